//! Completion channels and asynchronous events.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use nix::Result;
use nix::errno::Errno;
use qedr_nic::{Event, Source};
use rdma_core_sys::verbs::*;

use crate::node::{self, Node};
use crate::process::lock;
use crate::ready::Ready;

/// An object's context and handle.
pub type Owner = (usize, u32);

/// A file from which the program reads events.
pub struct EventFile {
    waiting: Mutex<VecDeque<(Owner, Vec<u8>)>>,
    ready: Ready,
}

impl EventFile {
    pub fn open() -> Result<(Arc<Self>, RawFd)> {
        let file = Arc::new(Self { waiting: Mutex::default(), ready: Ready::new()? });
        Ok((Arc::clone(&file), node::register(file.ready.descriptor()?, file)))
    }

    /// Changes the queue, and keeps the descriptor readable while that holds anything.
    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<(Owner, Vec<u8>)>) -> T) -> T {
        node::without_fork(|| {
            let mut waiting = lock(&self.waiting);
            let (before, result) = (waiting.len(), change(&mut waiting));
            self.ready.follow(before, waiting.len());
            result
        })
    }
}

impl Node for EventFile {
    fn read(&self, into: &mut [u8]) -> Result<usize> {
        loop {
            let length = self.change(|waiting| {
                let (_, event) = waiting.front().ok_or(Errno::EAGAIN)?;
                let length = event.len();
                into.get_mut(..length).ok_or(Errno::EINVAL)?.copy_from_slice(event);
                waiting.pop_front();
                Ok(length)
            });
            match length {
                Err(Errno::EAGAIN) => self.ready.wait()?,
                outcome => return outcome,
            }
        }
    }

    /// Linux opens an event file for reading only.
    fn write(&self, _bytes: &[u8]) -> Result<usize> {
        Err(Errno::EBADF)
    }

    /// The child has a copy of the queue, so its descriptor must follow that and not the parent's.
    fn forked(&self, descriptors: &[RawFd]) {
        if self.ready.renew(descriptors).is_ok() {
            self.ready.follow(0, lock(&self.waiting).len());
        }
    }
}

/// One kind of event of one object, on its way to a file.
struct Feed {
    file: Option<Arc<EventFile>>,
    raised: u32,
}

impl Feed {
    fn push(&mut self, owner: Owner, event: Vec<u8>) {
        if let Some(file) = &self.file {
            self.raised = self.raised.wrapping_add(1);
            file.change(|waiting| waiting.push_back((owner, event)));
        }
    }

    /// Withdraws the events that the program has not read, and returns how many it has.
    fn end(self, owner: Owner) -> u32 {
        let withdraw = |waiting: &mut VecDeque<(Owner, _)>| {
            let before = waiting.len();
            waiting.retain(|(from, _)| *from != owner);
            (before - waiting.len()) as u32
        };
        let file = self.file.filter(|_| self.raised != 0);
        self.raised.wrapping_sub(file.map_or(0, |file| file.change(withdraw)))
    }
}

struct Listener {
    /// What the program knows the object by.
    user_handle: u64,
    completions: Feed,
    others: Feed,
}

/// How many events of an object the program has read. It must acknowledge them all.
#[derive(Clone, Copy, Default)]
pub struct Reported {
    pub completions: u32,
    pub others: u32,
}

/// Who is told of a NIC's interrupts. An XRC QP may have several handles.
#[derive(Default)]
pub struct Listeners(BTreeMap<(Source, Owner), Listener>);

impl Listeners {
    pub fn add(
        &mut self,
        source: Source,
        owner: Owner,
        user_handle: u64,
        files: [Option<Arc<EventFile>>; 2],
    ) {
        let [completions, others] = files.map(|file| Feed { file, raised: 0 });
        self.0.insert((source, owner), Listener { user_handle, completions, others });
    }

    pub fn remove(&mut self, source: Source, owner: Owner) -> Reported {
        self.0.remove(&(source, owner)).map_or_else(Reported::default, |listener| Reported {
            completions: listener.completions.end(owner),
            others: listener.others.end(owner),
        })
    }

    pub fn tell(&mut self, source: Source, event: Event) {
        let all = (source, (0, 0))..=(source, (usize::MAX, u32::MAX));
        for (&(_, owner), listener) in self.0.range_mut(all) {
            // An `ib_uverbs_comp_event_desc`, or an `ib_uverbs_async_event_desc`.
            let element = listener.user_handle.to_ne_bytes();
            match async_type(event) {
                None => listener.completions.push(owner, element.into()),
                Some(code) => listener
                    .others
                    .push(owner, [&element[..], &code.to_ne_bytes(), &[0; 4]].concat()),
            }
        }
    }
}

fn async_type(event: Event) -> Option<ibv_event_type> {
    Some(match event {
        Event::Completion => return None,
        Event::CqOverrun => IBV_EVENT_CQ_ERR,
        Event::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
        Event::AccessError => IBV_EVENT_QP_ACCESS_ERR,
        Event::QpFatal => IBV_EVENT_QP_FATAL,
        Event::SqDrained => IBV_EVENT_SQ_DRAINED,
        Event::SrqLimit => IBV_EVENT_SRQ_LIMIT_REACHED,
        Event::SrqEmpty => IBV_EVENT_SRQ_ERR,
    })
}
