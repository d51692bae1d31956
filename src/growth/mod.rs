//! `ibv_resize_cq`: a CQ that grows, as several rings behind one `ibv_cq`.
//!
//! A server often starts with a small CQ, and makes it larger as clients connect. But this kernel
//! driver cannot resize a CQ (`qedr_dev_ops` lacks `resize_cq`), and a QP keeps the CQ that it was
//! created with. So a resize adds a new and larger ring, for the queues that are created later:
//!
//! ```text
//!  ibv_create_cq(255)     ring 0, 255 deep      <- QPs 1 and 2
//!  ibv_resize_cq(1023)    ring 1, 1,023 deep    <- QPs 3, 4, ...
//! ```
//!
//! QPs 1 and 2 stay on ring 0. That is safe only if ring 0 can hold every completion that they could
//! have outstanding. So each queue makes a [`Reservation`], and a resize is refused if the newest
//! ring's reservations come to more than its depth.
//!
//! Each ring is a whole [`CompletionQueue`], and knows nothing of the others. A poll or an arming
//! visits them all. Most CQs never grow, and pay for this with one test of a pointer.

use std::iter::successors;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rdma_core_sys::verbs::ibv_wc;

use crate::os::error::{Error, Result, require};
use crate::os::heap::{Shared, try_box};
use crate::os::lock::{Lock, LockMode, Patience};
use crate::queue::cq::{CompletionQueue, CqState};
use crate::queue::shared_receive::SharedReceiveQueue;

/// One ring, which to the kernel is a CQ of its own.
#[repr(C)]
pub struct KernelCq {
    pub queue: Shared<CompletionQueue>,
    /// The inner cell lets the box be allocated before the kernel creates the ring.
    next: OnceLock<Box<OnceLock<KernelCq>>>,
    /// What the kernel's commands call it. This has nothing to do with the handle in a CQE.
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

/// The sum of the reservations on the newest ring. The older rings get no more queues.
#[derive(Default)]
struct Reserved {
    /// Which ring that is, counting from 0.
    ring: u32,
    completions: u64,
    /// Each SRQ, and how many QPs use it.
    srqs: Vec<(usize, u32)>,
}

impl Reserved {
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

/// A queue's room in one ring. It is given back when this is dropped.
pub struct Reservation {
    pub queue: Shared<CompletionQueue>,
    pub handle: u32,
    ring: u32,
    demand: Demand,
    reserved: Shared<Lock<Reserved>>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Ok(mut reserved) = self.reserved.lock(Patience::Limited)
            && reserved.ring == self.ring
        {
            reserved.remove(self.demand);
        }
    }
}

/// The rings of one `ibv_cq`, as a list that only ever gets longer, so a poll needs no lock to walk it.
#[repr(C)]
pub struct GrowingCq {
    pub first: KernelCq,
    /// Where the next poll starts. Pollers may race for it, which only repeats a turn.
    turn: AtomicU32,
    reserved: Shared<Lock<Reserved>>,
}

impl GrowingCq {
    pub fn new(first: KernelCq) -> Result<Self> {
        let reserved = Shared::new(Lock::new(Reserved::default(), LockMode::any_thread()))?;
        Ok(Self { first, turn: AtomicU32::new(0), reserved })
    }

    /// If it has not, the data path goes straight to the first ring.
    #[inline(always)]
    pub fn has_grown(&self) -> bool {
        self.first.next.get().is_some()
    }

    /// The oldest comes first.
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
        let mut reserved = self.reserved.lock(Patience::Limited)?;
        while let Some(ring) = self.all().nth(reserved.ring as usize).filter(|_| reserved.ring > 0)
        {
            destroy(ring)?;
            reserved.ring -= 1;
        }
        Ok(())
    }

    pub fn has_queues(&self) -> bool {
        !self.reserved.has_one_owner()
    }

    pub fn reserve(&self, demand: Demand) -> Result<Reservation> {
        let mut reserved = self.reserved.lock(Patience::Endless)?;
        reserved.add(demand)?;
        let KernelCq { queue, handle, .. } = self.newest();
        let (ring, reserved) = (reserved.ring, self.reserved.clone());
        Ok(Reservation { queue: queue.clone(), handle: *handle, ring, demand, reserved })
    }

    /// Makes the depth at least `depth`, and gives `show` the result. `create` makes a ring of at
    /// least the depth that it is given, which is at most `limit`. A ring never shrinks.
    pub fn resize(
        &self,
        (depth, limit): (u32, u32),
        create: impl FnOnce(u32) -> Result<KernelCq>,
        show: impl FnOnce(u32),
    ) -> Result<()> {
        let mut reserved = self.reserved.lock(Patience::Endless)?;
        let (newest, waiting) = (self.newest(), self.all().map(|ring| ring.queue.waiting()));
        require(
            waiting.sum::<Result<u32>>()? <= depth,
            Error::invalid("more CQEs than that are waiting"),
        )?;
        let holds = newest.queue.depth();
        if depth > holds {
            let too_many =
                Error::unsupported("the CQ's queues could overflow the ring that they have");
            require(reserved.completions <= holds.into(), too_many)?;
            // Nothing may fail once the kernel has the ring.
            let place = try_box(OnceLock::new())?;
            // It grows by half at least, so that many small resizes leave few rings to poll.
            let ring = create(depth.max(holds + holds / 2).min(limit))?;
            place.get_or_init(|| ring);
            newest.next.get_or_init(|| place);
            *reserved = Reserved { ring: reserved.ring + 1, ..Reserved::default() };
            // The ring is listed by now. So an arming that races with us either finds it in the
            // list, or has reached the older ring in time to be copied.
            self.newest().queue.copy_arming(&newest.queue);
        }
        show(self.newest().queue.depth());
        Ok(())
    }

    /// Each ring may raise an event of its own.
    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) {
        self.visit(
            #[inline(always)]
            move |queue| queue.arm(solicited_only),
        );
    }

    /// Every ring is told, because an event does not say which one raised it.
    #[inline(always)]
    pub fn read_event(&self) {
        self.visit(CompletionQueue::read_event);
    }

    /// It looks for the next ring only after each visit, which [`resize`](Self::resize) relies on.
    #[inline(always)]
    fn visit(&self, work: impl Fn(&CompletionQueue)) {
        work(&self.first.queue);
        if self.has_grown() {
            self.visit_added(work);
        }
    }

    #[cold]
    #[inline(never)]
    fn visit_added(&self, work: impl Fn(&CompletionQueue)) {
        let mut ring = &self.first;
        while let Some(next) = ring.next() {
            work(&next.queue);
            ring = next;
        }
    }

    #[inline(never)]
    pub fn is_empty(&self) -> bool {
        self.all().all(|ring| ring.queue.is_empty())
    }

    /// Polls the rings, starting at another each time so that none is starved. An extended poll holds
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
