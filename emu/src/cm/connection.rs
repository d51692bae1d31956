//! An id's handshake with its peer: request, reply, rejection and disconnection.

use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use rdma_core_sys::kernel::{rdma_ucm_conn_param, rdma_ucm_ece};
use rdma_core_sys::verbs::IBV_QPT_UD;

use super::event::{Event, Kind};
use super::id::{Id, State, hint_at_addresses, means_this_host};
use super::link::{Message, Offer, Port, Received, Request};

/// The room for private data in each message. The receiver always gets all of it.
const REQUEST_DATA: usize = 56;
const REPLY_DATA: usize = 196;
const REJECT_DATA: usize = 148;

// Reasons for a rejection, as the InfiniBand specification numbers them.
const TIMEOUT: u8 = 4;
const INVALID_SERVICE_ID: u8 = 8;
const CONSUMER_DEFINED: u8 = 28;
const VENDOR_OPTION_NOT_SUPPORTED: u8 = 35;

/// Linux sends a message 16 times, about 4.3 s apart.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(69);
const TIMEWAIT: Duration = Duration::from_millis(512);

fn padded(data: &[u8], length: u8, room: usize) -> Result<Vec<u8>> {
    if usize::from(length) > room {
        return Err(Errno::EINVAL);
    }
    let mut data = data[..length.into()].to_vec();
    data.resize(room, 0);
    Ok(data)
}

fn rejection(reason: u8, private_data: Vec<u8>) -> Event {
    let peer = Offer { private_data, ..Offer::default() };
    Event { status: reason.into(), peer, ..Event::new(Kind::Rejected) }
}

impl State {
    /// How long an id may stay in this state.
    pub fn timeout(self) -> Option<Duration> {
        match self {
            Self::RequestSent | Self::ReplySent | Self::DisconnectSent => Some(ANSWER_TIMEOUT),
            Self::Timewait => Some(TIMEWAIT),
            _ => None,
        }
    }

    /// Whether a peer can still say something.
    pub fn has_peer(self) -> bool {
        use State::*;
        matches!(
            self,
            Arriving { .. }
                | RequestSent
                | RequestReceived
                | ReplySent
                | ReplyReceived
                | Established
                | DisconnectSent
        )
    }

    /// Whether a request was ever sent or received.
    pub fn has_connected(self) -> bool {
        self.has_peer() || matches!(self, Self::DisconnectReceived | Self::Timewait | Self::Closed)
    }
}

impl Id {
    fn offer(&self, param: &rdma_ucm_conn_param, ece: rdma_ucm_ece, room: usize) -> Result<Offer> {
        Ok(Offer {
            qp_num: param.qp_num & 0xff_ffff,
            starting_psn: self.ours.starting_psn,
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            flow_control: param.flow_control & 1,
            retry_count: param.retry_count.min(7),
            rnr_retry_count: param.rnr_retry_count.min(7),
            srq: (param.srq != 0).into(),
            ece_vendor: ece.vendor_id,
            ece_options: ece.attr_mod,
            private_data: padded(&param.private_data, param.private_data_len, room)?,
        })
    }

    fn send(&mut self, message: &Message, next: State) -> Result<()> {
        self.link.as_ref().ok_or(Errno::EINVAL)?.send(message);
        self.state = next;
        Ok(())
    }

    fn hang_up(&mut self, next: State) {
        self.link = None;
        self.state = next;
    }

    /// Takes the peer's word for how many reads each side may have outstanding.
    fn adopt(&mut self, theirs: Offer, kind: Kind) -> Event {
        self.ours.responder_resources = theirs.initiator_depth;
        self.ours.initiator_depth = theirs.responder_resources;
        self.theirs = theirs.clone();
        Event { peer: theirs, ..Event::new(kind) }
    }

    pub fn connect(
        &mut self,
        param: &rdma_ucm_conn_param,
        ece: rdma_ucm_ece,
    ) -> Result<Option<Event>> {
        self.require(State::RouteResolved)?;
        let (Some(source), Some(source_nic), Some(destination), Some(destination_nic), 1..) =
            (self.source, self.nic, self.destination, self.peer_nic, param.valid)
        else {
            return Err(Errno::EINVAL);
        };
        if self.qp_type == IBV_QPT_UD {
            return Err(Errno::EOPNOTSUPP);
        }
        self.ours = self.offer(param, ece, REQUEST_DATA)?;
        let (space, number) = (self.port_space, destination.port());
        let reach = |ipv6_only| Port { nic: destination_nic, space, number, ipv6_only }.connect();
        self.link = match reach(destination.is_ipv6()).or_else(|_| reach(false)) {
            Err(Errno::ECONNREFUSED | Errno::EAGAIN) => {
                if means_this_host(destination.ip()) {
                    hint_at_addresses(format_args!("nothing in this run listens at {destination}"));
                }
                self.state = State::Closed;
                return Ok(Some(rejection(INVALID_SERVICE_ID, vec![0; REJECT_DATA])));
            }
            link => Some(link?),
        };
        let (tos, offer) = (self.options.tos, self.ours.clone());
        let request = Request { source, source_nic, destination, destination_nic, tos, offer };
        self.send(&Message::Request(request), State::RequestSent)?;
        Ok(None)
    }

    /// Makes this new id the passive end of `request`.
    pub fn on_request(&mut self, request: Request) -> Event {
        (self.source, self.nic) = (Some(request.destination), Some(request.destination_nic));
        (self.destination, self.peer_nic) = (Some(request.source), Some(request.source_nic));
        self.options.tos = request.tos;
        self.ours.retry_count = request.offer.retry_count;
        self.state = State::RequestReceived;
        self.adopt(request.offer, Kind::ConnectRequest)
    }

    /// Answers a request, or without valid parameters confirms the peer's answer.
    pub fn accept(&mut self, param: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Result<()> {
        if param.valid == 0 {
            self.require(State::ReplyReceived)?;
            return self.send(&Message::ReadyToUse, State::Established);
        }
        self.require(State::RequestReceived)?;
        let offer =
            self.offer(param, ece, REPLY_DATA).inspect_err(|_| self.hang_up(State::Closed))?;
        // The request sets the retry count for both directions.
        self.ours = Offer { retry_count: self.theirs.retry_count, ..offer.clone() };
        self.send(&Message::Reply(Offer { retry_count: 0, ..offer }), State::ReplySent)
    }

    pub fn reject(&mut self, reason: u8, data: &[u8], length: u8) -> Result<()> {
        use State::*;
        let reason = if reason == 0 { CONSUMER_DEFINED } else { reason };
        if !matches!(reason, CONSUMER_DEFINED | VENDOR_OPTION_NOT_SUPPORTED)
            || !matches!(self.state, RequestSent | RequestReceived | ReplySent | ReplyReceived)
        {
            return Err(Errno::EINVAL);
        }
        let private_data = padded(data, length, REJECT_DATA)?;
        self.send(&Message::Reject { reason, private_data }, Closed)
    }

    /// Turns away a request that the listener does not serve.
    pub fn refuse(&mut self) {
        let private_data = vec![0; REJECT_DATA];
        let message = Message::Reject { reason: INVALID_SERVICE_ID, private_data };
        let _ = self.send(&message, State::Closed);
    }

    pub fn disconnect(&mut self) -> Result<()> {
        match self.state {
            State::Established => return self.send(&Message::Disconnect, State::DisconnectSent),
            State::DisconnectReceived => self.hang_up(State::Timewait),
            state if state.has_connected() => {}
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    /// The program saw data arrive before the handshake's last message.
    pub fn assume_established(&mut self) -> Result<Event> {
        if self.state == State::Established {
            return Err(Errno::EISCONN);
        }
        self.require(State::ReplySent)?;
        self.state = State::Established;
        Ok(Event::new(Kind::Established))
    }

    pub fn on_received(&mut self, received: Received) -> Option<Event> {
        use State::*;
        let Received::Message(message) = received else { return Some(self.on_hang_up()) };
        let (next, event) = match (self.state, message) {
            (RequestSent, Message::Reply(offer)) => {
                (ReplyReceived, self.adopt(offer, Kind::ConnectResponse))
            }
            (ReplySent, Message::ReadyToUse) => (Established, Event::new(Kind::Established)),
            (Established, Message::Disconnect) => {
                (DisconnectReceived, Event::new(Kind::Disconnected))
            }
            (DisconnectSent, Message::Disconnect) => return Some(self.on_hang_up()),
            (_, Message::Reject { reason, private_data }) => {
                (Closed, rejection(reason, private_data))
            }
            _ => return None,
        };
        self.state = next;
        Some(event)
    }

    /// The peer destroyed its id or died. This is what its kernel would have sent for it.
    fn on_hang_up(&mut self) -> Event {
        let (next, event) = match self.state {
            State::Established => (State::DisconnectReceived, Event::new(Kind::Disconnected)),
            State::DisconnectSent => (State::Timewait, Event::new(Kind::Disconnected)),
            State::RequestReceived => (State::Closed, rejection(TIMEOUT, vec![0; REJECT_DATA])),
            _ => (State::Closed, rejection(CONSUMER_DEFINED, vec![0; REJECT_DATA])),
        };
        self.hang_up(next);
        event
    }

    pub fn on_timeout(&mut self) -> Event {
        let (next, event) = match self.state {
            State::Timewait => (State::Closed, Event::new(Kind::TimewaitExit)),
            State::DisconnectSent => {
                (State::Timewait, Event::failure(Kind::Disconnected, Errno::ETIMEDOUT))
            }
            _ => (State::Closed, Event::failure(Kind::Unreachable, Errno::ETIMEDOUT)),
        };
        self.hang_up(next);
        event
    }
}
