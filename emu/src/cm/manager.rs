//! The process's ids and channels, and the delivery of events from one to the other.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use slab::Slab;

use super::event::{ChannelKey, Event, EventQueue, Handle};
use super::id::{Id, State};
use super::link::{Claim, Link, Message, Received};

pub struct Manager {
    ids: Slab<Id>,
    channels: Slab<EventQueue>,
    /// Watches each id's sockets and timer, under the id's handle.
    epoll: Arc<Epoll>,
}

fn start_timer(after: Duration) -> Result<TimerFd> {
    let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
    timer.set(Expiration::OneShot(after.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}

fn watch(epoll: &Epoll, source: impl AsFd, handle: Handle) -> Result<()> {
    let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, handle.into());
    match epoll.add(source, interest) {
        Err(Errno::EEXIST) => Ok(()),
        outcome => outcome,
    }
}

impl Manager {
    pub fn new(epoll: Arc<Epoll>) -> Self {
        Self { ids: Slab::new(), channels: Slab::new(), epoll }
    }

    pub fn add_channel(&mut self, queue: EventQueue) -> ChannelKey {
        self.channels.insert(queue)
    }

    pub fn remove_channel(&mut self, key: ChannelKey) {
        for handle in self.handles_where(|id| id.channel == Some(key)) {
            self.destroy(handle);
        }
        self.channels.remove(key);
    }

    fn handles_where(&self, test: impl Fn(&Id) -> bool) -> Vec<Handle> {
        self.ids.iter().filter(|(_, id)| test(id)).map(|(key, _)| key as Handle).collect()
    }

    pub fn queue(&mut self, key: ChannelKey) -> Result<&mut EventQueue> {
        self.channels.get_mut(key).ok_or(Errno::EINVAL)
    }

    pub fn insert(&mut self, id: Id) -> Handle {
        self.ids.insert(id) as Handle
    }

    pub fn id(&mut self, handle: Handle) -> Result<&mut Id> {
        self.ids.get_mut(handle as usize).ok_or(Errno::ENOENT)
    }

    /// An id that the program names through `channel`.
    pub fn owned_id(&mut self, channel: ChannelKey, handle: Handle) -> Result<&mut Id> {
        let id = self.id(handle)?;
        if id.channel == Some(channel) { Ok(id) } else { Err(Errno::EINVAL) }
    }

    fn take_events(&mut self, handle: Handle) -> Vec<Event> {
        let channel = self.id(handle).ok().and_then(|id| id.channel);
        let queue = channel.and_then(|key| self.channels.get_mut(key));
        queue.map(|queue| queue.take_events_of(handle)).unwrap_or_default()
    }

    /// A listener takes with it the requests that the program has not seen.
    pub fn destroy(&mut self, handle: Handle) {
        let mut doomed = self.handles_where(|id| id.state == State::Arriving { listener: handle });
        doomed.extend(self.take_events(handle).iter().filter_map(|event| event.new_id));
        for handle in doomed.into_iter().chain([handle]) {
            self.ids.try_remove(handle as usize);
        }
    }

    pub fn migrate(&mut self, handle: Handle, to: ChannelKey) -> Result<()> {
        let events = self.take_events(handle);
        self.id(handle)?.channel = Some(to);
        let queue = self.queue(to)?;
        events.into_iter().for_each(|event| queue.push(handle, event));
        Ok(())
    }

    /// Applies `change` to an id, then delivers its event and waits for what its new state needs.
    pub fn update(
        &mut self,
        handle: Handle,
        change: impl FnOnce(&mut Id) -> Result<Option<Event>>,
    ) -> Result<()> {
        let id = self.ids.get_mut(handle as usize).ok_or(Errno::ENOENT)?;
        let before = id.state;
        let outcome = change(id);
        if id.state != before {
            id.timer = id.state.timeout().map(start_timer).transpose()?;
            if let Some(timer) = &id.timer {
                watch(&self.epoll, timer, handle)?;
            }
            if let Some(link) = &id.link {
                watch(&self.epoll, link, handle)?;
            }
            if id.state == State::Listening {
                id.claims.iter().try_for_each(|claim| watch(&self.epoll, claim, handle))?;
            }
        }
        if let (Some(event), Some(key), true) = (outcome?, id.channel, id.uid != 0) {
            self.queue(key)?.push(handle, event);
        }
        Ok(())
    }

    /// Deals with whatever has happened to an id's link or timer.
    pub fn serve(&mut self, handle: Handle) -> Result<()> {
        loop {
            let id = self.id(handle)?;
            if id.state == State::Listening {
                let Some(link) = id.claims.iter().find_map(Claim::accept) else { return Ok(()) };
                let mut arrival = Id::new(id.host, id.port_space, id.qp_type);
                (arrival.link, arrival.options) = (Some(link), id.options);
                let arrival = self.insert(arrival);
                self.update(arrival, |id| {
                    id.state = State::Arriving { listener: handle };
                    Ok(None)
                })?;
            } else if id.state.has_peer()
                && let Some(received) = id.link.as_ref().and_then(Link::receive)
            {
                match id.state {
                    State::Arriving { listener } => self.on_request(handle, listener, received)?,
                    _ => self.update(handle, |id| Ok(id.on_received(received)))?,
                }
            } else if id.timer.as_ref().is_some_and(|timer| timer.wait().is_ok()) {
                self.update(handle, |id| Ok(Some(id.on_timeout())))?;
            } else {
                return Ok(());
            }
        }
    }

    fn on_request(&mut self, handle: Handle, listener: Handle, received: Received) -> Result<()> {
        let serves_ipv6 = self.id(listener)?.source.is_some_and(|address| address.is_ipv6());
        let id = self.id(handle)?;
        match received {
            Received::Message(Message::Request(request))
                if request.source_nic.is_loopback()
                    && id.host.contains(&request.destination_nic)
                    && (serves_ipv6 || request.destination.is_ipv4()) =>
            {
                let event = Event { new_id: Some(handle), ..id.on_request(request) };
                self.update(listener, |_| Ok(Some(event)))
            }
            _ => {
                id.refuse();
                self.destroy(handle);
                Ok(())
            }
        }
    }
}
