//! Events, and the queue in which they wait for the program.

use std::collections::VecDeque;
use std::sync::Arc;

use nix::errno::Errno;
use rdma_core_sys::kernel::*;

use super::link::Offer;
use crate::ready::Ready;

/// An id's number.
pub type Handle = u32;

pub type ChannelKey = usize;

/// librdmacm's `rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    TimewaitExit = 15,
}

pub struct Event {
    pub kind: Kind,
    /// A negative errno, or the reason for a rejection.
    pub status: i32,
    pub peer: Offer,
    /// The id that a connection request made.
    pub new_id: Option<Handle>,
}

impl Event {
    pub fn new(kind: Kind) -> Self {
        Self { kind, status: 0, peer: Offer::default(), new_id: None }
    }

    pub fn failure(kind: Kind, error: Errno) -> Self {
        Self { status: -(error as i32), ..Self::new(kind) }
    }

    pub fn encode(&self, handle: Handle) -> rdma_ucm_event_resp {
        let peer = &self.peer;
        let mut private_data = [0; RDMA_MAX_PRIVATE_DATA as usize];
        let length = peer.private_data.len().min(u8::MAX.into());
        private_data[..length].copy_from_slice(&peer.private_data[..length]);
        let mut response = rdma_ucm_event_resp {
            id: self.new_id.unwrap_or(handle),
            event: self.kind as u32,
            status: self.status as u32,
            ece: rdma_ucm_ece { vendor_id: peer.ece_vendor, attr_mod: peer.ece_options },
            ..Default::default()
        };
        response.param.conn = rdma_ucm_conn_param {
            qp_num: peer.qp_num,
            private_data,
            private_data_len: length as u8,
            srq: peer.srq,
            // The peer's reads are what this end must have resources for, and the other way round.
            responder_resources: peer.initiator_depth,
            initiator_depth: peer.responder_resources,
            flow_control: peer.flow_control,
            retry_count: peer.retry_count,
            rnr_retry_count: peer.rnr_retry_count,
            ..Default::default()
        };
        response
    }
}

pub struct EventQueue {
    events: VecDeque<(Handle, Event)>,
    ready: Arc<Ready>,
}

impl EventQueue {
    pub fn new(ready: Arc<Ready>) -> Self {
        Self { events: VecDeque::new(), ready }
    }

    pub fn push(&mut self, handle: Handle, event: Event) {
        self.change(|events| events.push_back((handle, event)));
    }

    pub fn first(&self) -> Option<&(Handle, Event)> {
        self.events.front()
    }

    pub fn remove_first(&mut self) {
        self.change(VecDeque::pop_front);
    }

    pub fn take_events_of(&mut self, handle: Handle) -> Vec<Event> {
        self.change(|events| {
            let (taken, kept): (VecDeque<_>, _) =
                events.drain(..).partition(|(owner, _)| *owner == handle);
            *events = kept;
            taken.into_iter().map(|(_, event)| event).collect()
        })
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<(Handle, Event)>) -> T) -> T {
        let (before, result) = (self.events.len(), change(&mut self.events));
        self.ready.follow(before, self.events.len());
        result
    }
}
