//! The backlog: CQEs that a control verb took out of the ring before the program asked for them.
//!
//! The ring can only be consumed from its head. So to be rid of a CQE that nobody will poll, a
//! control verb moves those before it here, and polls take from here first. The CQEs are a linked
//! list, so that those of one queue can leave without a pass over the others.

use qedr_hsi::RdmaCqeType;

use super::{Completions, Decoded, Publish, Table};
use crate::hw::cq_ring::Cqe;
use crate::os::error::Result;

const CHUNK_NODES: usize = 256;

type Link = Option<u32>;

#[derive(Clone, Copy, Default)]
struct Node {
    cqe: Cqe,
    /// In a free node, the next free one.
    older: Link,
    newer: Link,
    older_of_queue: u32,
}

/// One queue's CQEs in the backlog.
#[derive(Default)]
pub struct Chain {
    newest: u32,
    length: u32,
}

/// Room for more CQEs. It is allocated while the CQ's lock is free, and never moves.
pub struct Chunk(Vec<Node>);

impl Chunk {
    pub fn new() -> Result<Self> {
        let mut nodes = Vec::new();
        nodes.try_reserve_exact(CHUNK_NODES)?;
        nodes.resize(CHUNK_NODES, Node::default());
        Ok(Self(nodes))
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Backlog {
    length: u32,
    /// How many of its CQEs are receives or errors.
    maybe_solicited: u32,
    chunks: Vec<Chunk>,
    oldest: Link,
    newest: Link,
    free: Link,
}

impl Backlog {
    pub fn len(&self) -> u32 {
        self.length
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A CQE does not say whether its message was solicited.
    #[inline(always)]
    pub fn may_have_solicited(&self) -> bool {
        self.maybe_solicited > 0
    }

    pub fn add_room(&mut self, chunk: Chunk) -> Result<()> {
        self.chunks.try_reserve(1)?;
        let first = (self.chunks.len() * CHUNK_NODES) as u32;
        self.chunks.push(chunk);
        (first..first + CHUNK_NODES as u32).rev().for_each(|index| self.release(index));
        Ok(())
    }

    /// Fills `out` until it or the backlog runs out.
    #[cold]
    #[inline(never)]
    pub fn poll(&mut self, table: &mut Table, out: &mut Completions) {
        while !out.is_full() && self.decode_front(table, out) {}
    }

    /// Decodes the oldest CQE. False if there is none, or if it is not used up.
    pub fn decode_front(&mut self, table: &mut Table, out: &mut Completions) -> bool {
        let is_used_up =
            |cqe: &Cqe| table.decode(*cqe, Publish::AfterDoorbell, out) == Decoded::UsedUp;
        let Some(cqe) = self.front().filter(is_used_up) else { return false };
        self.pop_front(table.find(cqe).map_or(&mut Chain::default(), |row| &mut row.backlog));
        true
    }

    fn front(&mut self) -> Option<Cqe> {
        Some(self.node(self.oldest)?.cqe)
    }

    /// `None` if there is no room.
    pub fn push_back(&mut self, cqe: Cqe, chain: &mut Chain) -> Option<()> {
        let (index, older) = (self.free?, self.newest);
        let new = Node { cqe, older, newer: None, older_of_queue: chain.newest };
        self.free = std::mem::replace(self.node(self.free)?, new).older;
        match self.node(older) {
            Some(older) => older.newer = Some(index),
            None => self.oldest = Some(index),
        }
        (self.newest, self.length) = (Some(index), self.length + 1);
        self.maybe_solicited += u32::from(may_be_solicited(cqe));
        *chain = Chain { newest: index, length: chain.length + 1 };
        Some(())
    }

    /// `chain` is that of the front's queue.
    fn pop_front(&mut self, chain: &mut Chain) {
        chain.length = chain.length.saturating_sub(self.remove(self.oldest).is_some().into());
    }

    /// Drops all of one queue's CQEs, and returns how many they were.
    pub fn remove_all(&mut self, chain: &mut Chain) -> u32 {
        let Chain { mut newest, length } = std::mem::take(chain);
        for _ in 0..length {
            newest = self.remove(Some(newest)).unwrap_or_default().older_of_queue;
        }
        length
    }

    fn remove(&mut self, index: Link) -> Option<Node> {
        let node = *self.node(index)?;
        match self.node(node.older) {
            Some(older) => older.newer = node.newer,
            None => self.oldest = node.newer,
        }
        match self.node(node.newer) {
            Some(newer) => newer.older = node.older,
            None => self.newest = node.older,
        }
        self.release(index?);
        self.length -= 1;
        self.maybe_solicited -= u32::from(may_be_solicited(node.cqe));
        Some(node)
    }

    fn release(&mut self, index: u32) {
        let next = self.free.replace(index);
        self.node(self.free).into_iter().for_each(|node| node.older = next);
    }

    fn node(&mut self, index: Link) -> Option<&mut Node> {
        let index = index? as usize;
        self.chunks.get_mut(index / CHUNK_NODES)?.0.get_mut(index % CHUNK_NODES)
    }
}

fn may_be_solicited(cqe: Cqe) -> bool {
    cqe.cqe_type() != RdmaCqeType::REQUESTER || cqe.common().status != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_queues_cqes_leave_and_make_room_for_others() {
        let (mut backlog, mut chains) = (Backlog::default(), <[Chain; 2]>::default());
        backlog.add_room(Chunk::new().unwrap()).unwrap();
        let mut push = |backlog: &mut Backlog, id: u64| {
            backlog.push_back(Cqe([id; 4]), &mut chains[id as usize % 2]).is_some()
        };
        assert_eq!((0..300).take_while(|id| push(&mut backlog, *id)).count(), CHUNK_NODES);

        let [even, odd] = &mut chains;
        backlog.pop_front(even);
        assert_eq!((backlog.remove_all(even), backlog.len()), (127, 128));
        (257..513).step_by(2).for_each(|id| backlog.push_back(Cqe([id; 4]), odd).unwrap());
        let left = std::iter::from_fn(|| backlog.front().inspect(|_| backlog.pop_front(odd)));
        assert!(left.map(|cqe| cqe.0[0]).eq((1..513).step_by(2)));
    }
}
