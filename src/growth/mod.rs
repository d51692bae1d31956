//! A CQ that grows, as several rings behind one `ibv_cq`.
//!
//! The kernel cannot resize a CQ, and a QP cannot change its CQ. So the queues that exist stay on
//! their ring, which must hold all that they can ever have outstanding, and later ones get a new and
//! larger ring. Each ring is a whole [`CompletionQueue`], and knows nothing of the others.

use std::iter::successors;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rdma_core_sys::verbs::ibv_wc;

use crate::os::cpu::unlikely;
use crate::os::error::{Error, Result, require};
use crate::os::heap::{Shared, try_box};
use crate::os::lock::{Lock, LockMode, Patience};
use crate::queue::cq::{CompletionQueue, CqState};
use crate::queue::shared_receive::SharedReceiveQueue;

#[repr(C)]
pub struct KernelCq {
    pub queue: Shared<CompletionQueue>,
    /// The inner cell lets the box be allocated before the kernel creates the ring.
    next: OnceLock<Box<OnceLock<KernelCq>>>,
    /// What the kernel's commands call it.
    pub handle: u32,
}

impl KernelCq {
    pub fn new(queue: Shared<CompletionQueue>, handle: u32) -> Self {
        Self { queue, next: OnceLock::new(), handle }
    }

    fn next(&self) -> Option<&Self> {
        self.next.get()?.get()
    }
}

/// The most completions that a queue can have outstanding.
#[derive(Clone, Copy)]
pub enum Demand {
    Own(u32),
    /// An SRQ counts once on a ring, however many of the ring's QPs use it.
    Shared {
        srq: usize,
        depth: u32,
    },
}

impl Demand {
    pub fn of_srq(srq: &SharedReceiveQueue) -> Self {
        Self::Shared { srq: srq.identity(), depth: srq.depth.into() }
    }
}

/// The demand on the newest ring. The others were large enough, and get no more queues.
#[derive(Default)]
struct Load {
    ring: u32,
    completions: u64,
    /// Each SRQ, and how many QPs use it.
    srqs: Vec<(usize, u32)>,
}

impl Load {
    fn add(&mut self, demand: Demand) -> Result<()> {
        self.completions += u64::from(match demand {
            Demand::Own(depth) => depth,
            Demand::Shared { srq, depth } => {
                if let Some((_, users)) = self.srqs.iter_mut().find(|(known, _)| *known == srq) {
                    *users += 1;
                    return Ok(());
                }
                self.srqs.try_reserve(1)?;
                self.srqs.push((srq, 1));
                depth
            }
        });
        Ok(())
    }

    fn remove(&mut self, demand: Demand) {
        match demand {
            Demand::Own(depth) => self.completions -= u64::from(depth),
            Demand::Shared { srq, depth } => self.srqs.retain_mut(|(known, users)| {
                *users -= u32::from(*known == srq);
                self.completions -= if *users == 0 { depth.into() } else { 0 };
                *users > 0
            }),
        }
    }
}

/// A queue's claim on a ring, for as long as the queue exists.
pub struct Seat {
    pub queue: Shared<CompletionQueue>,
    pub handle: u32,
    ring: u32,
    demand: Demand,
    load: Shared<Lock<Load>>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Ok(mut load) = self.load.lock(Patience::Limited)
            && load.ring == self.ring
        {
            load.remove(self.demand);
        }
    }
}

#[repr(C)]
pub struct Rings {
    pub first: KernelCq,
    /// Where the next poll starts. Pollers may race for it, which only repeats a turn.
    turn: AtomicU32,
    load: Shared<Lock<Load>>,
}

impl Rings {
    pub fn new(first: KernelCq) -> Result<Self> {
        let load = Shared::new(Lock::new(Load::default(), LockMode::any_thread()))?;
        Ok(Self { first, turn: AtomicU32::new(0), load })
    }

    /// All that the data path asks of a CQ that never grew.
    #[inline(always)]
    pub fn has_grown(&self) -> bool {
        self.first.next.get().is_some()
    }

    /// From the oldest.
    pub fn all(&self) -> impl Iterator<Item = &KernelCq> + Clone {
        successors(Some(&self.first), |ring| ring.next())
    }

    fn newest(&self) -> &KernelCq {
        self.all().last().unwrap_or(&self.first)
    }

    /// Has `destroy` destroy each ring after the first. If it fails, a later call goes on from there.
    pub fn give_up_added(&self, mut destroy: impl FnMut(&KernelCq) -> Result<()>) -> Result<()> {
        if !self.has_grown() {
            return Ok(());
        }
        let mut load = self.load.lock(Patience::Limited)?;
        while let Some(ring) = self.all().nth(load.ring as usize).filter(|_| load.ring > 0) {
            destroy(ring)?;
            load.ring -= 1;
        }
        Ok(())
    }

    pub fn has_queues(&self) -> bool {
        !self.load.has_one_owner()
    }

    pub fn seat(&self, demand: Demand) -> Result<Seat> {
        let mut load = self.load.lock(Patience::Endless)?;
        load.add(demand)?;
        let KernelCq { queue, handle, .. } = self.newest();
        let (ring, load) = (load.ring, self.load.clone());
        Ok(Seat { queue: queue.clone(), handle: *handle, ring, demand, load })
    }

    /// Makes the depth at least `depth`, and gives `show` the result. `create` makes a ring of at
    /// least the depth that it is given, which is at most `limit`. A ring never shrinks.
    pub fn resize(
        &self,
        (depth, limit): (u32, u32),
        create: impl FnOnce(u32) -> Result<KernelCq>,
        show: impl FnOnce(u32),
    ) -> Result<()> {
        let mut load = self.load.lock(Patience::Endless)?;
        let (newest, waiting) = (self.newest(), self.all().map(|ring| ring.queue.waiting()));
        require(
            waiting.sum::<Result<u32>>()? <= depth,
            Error::invalid("more CQEs than that are waiting"),
        )?;
        let holds = newest.queue.depth();
        if depth > holds {
            let too_many =
                Error::unsupported("the CQ's queues could overflow the ring that they have");
            require(load.completions <= holds.into(), too_many)?;
            // Nothing may fail once the kernel has the ring.
            let place = try_box(OnceLock::new())?;
            // By half at least, so that many small steps make few rings for a poll to visit.
            let ring = create(depth.max(holds + holds / 2).min(limit))?;
            place.get_or_init(|| ring);
            newest.next.get_or_init(|| place);
            // After the ring is listed, so that an arming reaches it one way or the other.
            *load = Load { ring: load.ring + 1, ..Load::default() };
            self.newest().queue.copy_arming(&newest.queue)?;
        }
        show(self.newest().queue.depth());
        Ok(())
    }

    /// Each ring may raise an event of its own.
    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) {
        self.visit(
            #[inline(always)]
            |queue| queue.arm(solicited_only),
        );
    }

    /// An event does not say which ring raised it.
    #[inline(always)]
    pub fn read_event(&self) {
        self.visit(CompletionQueue::read_event);
    }

    /// Looks for the next ring only after each visit. So a ring that is being added is either
    /// visited, or copies what the visit did to the one before it.
    #[inline(always)]
    fn visit(&self, work: impl Fn(&CompletionQueue)) {
        let mut ring = &self.first;
        loop {
            work(&ring.queue);
            let Some(next) = ring.next() else { return };
            unlikely();
            ring = next;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all().all(|ring| ring.queue.is_empty())
    }

    /// Polls the rings, from another one each time, so that none is starved. An extended poll holds
    /// the first ring's lock throughout, and passes its state.
    #[inline(never)]
    pub fn poll(&self, mut first: Option<&mut CqState>, room: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (turn, rings) = (self.turn.load(Relaxed) as usize, self.all().enumerate());
        let mut filled = 0;
        for (index, KernelCq { queue, .. }) in rings.clone().skip(turn).chain(rings.take(turn)) {
            let Some(rest @ [_, ..]) = room.get_mut(filled..) else { break };
            filled += match first.as_mut() {
                _ if queue.is_empty() => continue,
                Some(state) if index == 0 => queue.poll(state, rest),
                _ => queue.lock_and_poll(rest),
            };
            self.turn.store(index as u32 + 1, Relaxed);
        }
        filled
    }
}
