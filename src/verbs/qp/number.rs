//! Keeping a QP's number through the kernel's RESET.
//!
//! Linux's `qed` frees the number of a RoCE QP that goes to RESET, and the QP goes on using it. The
//! next QP of any process gets the same one, and the NIC has one context for the two. Marvell's
//! `qed` keeps the number, as a mended Linux would.
//!
//! Linux gives out the lowest free number, and frees none for a QP that is destroyed in RESET. So
//! to take a number back we create spare QPs until one has it, and destroy that one as it is.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};
use std::time::Duration;
use std::{process, thread};

use rdma_core_sys::verbs::IBV_QPS_RESET;

use super::spare::{Spare, Spares};
use crate::error::Result;
use crate::hw::heap::try_box;

/// What the kernel's RESET does with a number.
#[derive(Clone, Copy, PartialEq)]
pub enum AtReset {
    Freed,
    Kept,
}

/// The right to create QPs in this process. Creating one of the program's shares it. A thread that
/// leaves a number free for a moment has it alone, so no other thread can be given that number.
struct Allocator {
    process: u32,
    /// What has been learnt of the kernel.
    at_reset: RwLock<Option<AtReset>>,
}

/// Each process has its own, as a forked child may inherit its parent's locked.
fn allocator() -> Result<&'static Allocator> {
    static CURRENT: AtomicPtr<Allocator> = AtomicPtr::new(std::ptr::null_mut());
    let process = process::id();
    loop {
        let current = CURRENT.load(Acquire);
        // SAFETY: it is NULL, or came from a box that is never freed.
        if let Some(ours) = unsafe { current.as_ref() }.filter(|it| it.process == process) {
            return Ok(ours);
        }
        let new = Box::into_raw(try_box(Allocator { process, at_reset: RwLock::new(None) })?);
        if CURRENT.compare_exchange(current, new, AcqRel, Acquire).is_err() {
            // SAFETY: it came from a box, and no other thread has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

/// Runs a command that creates one of the program's QPs.
pub fn allocate(create: impl FnOnce() -> Result<()>) -> Result<()> {
    let _shared = allocator()?.at_reset.read().unwrap_or_else(PoisonError::into_inner);
    create()
}

/// While this lives, no other thread of the process creates a QP.
pub struct Exclusive(RwLockWriteGuard<'static, Option<AtReset>>);

impl Exclusive {
    pub fn new() -> Result<Self> {
        Ok(Self(allocator()?.at_reset.write().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Finds out by trying, the first time. That takes two free numbers.
    pub fn at_reset(&mut self, spares: &Spares) -> Result<AtReset> {
        match *self.0 {
            Some(known) => Ok(known),
            None => Ok(*self.0.insert(try_reset(spares)?)),
        }
    }

    /// Gives a spare in RESET that has the number `wanted`, unless that is not free in time.
    pub fn take(&self, spares: &Spares, wanted: u32, patience: Duration) -> Result<Option<Spare>> {
        // These hold the free numbers below it, until the search is over.
        let mut lower = Vec::new();
        let mut pause = Duration::from_micros(50);
        loop {
            lower.try_reserve(1)?;
            let outcome = match spares.create() {
                Ok(spare) if spare.number() == wanted => return Ok(Some(spare)),
                Ok(spare) if spare.number() < wanted => {
                    lower.push(spare.parked()?);
                    continue;
                }
                Ok(higher) => higher.parked().map(|_| None),
                // On a full card, creation fails until our own number is free.
                Err(error) => Err(error),
            };
            // The pauses double, so their sum is within the patience.
            if pause * 2 > patience {
                return outcome;
            }
            thread::sleep(pause);
            pause *= 2;
        }
    }
}

/// Resets a spare, and sees whether the next one gets its number.
///
/// If it does, the kernel frees numbers. If not, another process may just have been quicker, so
/// the test is repeated. A round counts for most if the spare's number was the lowest free one both
/// before and after it, as another process would have had to take it and give it back meanwhile.
fn try_reset(spares: &Spares) -> Result<AtReset> {
    const PROOF: u32 = 128;
    const UNDISTURBED_ROUND: u32 = 16;
    let (mut evidence, mut last) = (0, None);
    while evidence < PROOF {
        let first = spares.create()?;
        if let Err(error) = first.qp().move_to(IBV_QPS_RESET) {
            return first.parked().and(Err(error));
        }
        let second = spares.create()?.parked()?;
        if second.number() == first.number() {
            return Ok(AtReset::Freed);
        }
        let is_undisturbed = last == Some(first.number()) && second.number() > first.number();
        evidence += if is_undisturbed { UNDISTURBED_ROUND } else { 1 };
        last = Some(first.number());
    }
    Ok(AtReset::Kept)
}
