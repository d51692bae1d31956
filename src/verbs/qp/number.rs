//! Keeping a QP's number through the kernel's RESET.
//!
//! Linux's `qed` frees the number of a RoCE QP that goes to RESET, and the QP goes on using it. The
//! next QP of any process gets the same one, and the NIC has one context for the two. Marvell's
//! `qed` keeps the number, as a mended Linux would.
//!
//! Linux gives out the lowest free number, and frees none for a QP that is destroyed in RESET. So
//! the thread that resets a QP first makes a [`Claim`] to its number, and then creates spare QPs
//! until one has it. Whichever thread is given a claimed number destroys its new QP as it is, which
//! leaves the number to the claimant, and creates another. It need not wait for the search.

use std::sync::{
    Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
};
use std::thread;
use std::time::{Duration, Instant};

use rdma_core_sys::verbs::{IBV_QPT_XRC_RECV, ibv_qp};

use super::probe::{self, AtReset};
use super::spare::Spares;
use crate::kernel::qp::KernelQp;
use crate::os::error::Result;
use crate::os::mutex::lock;
use crate::os::per_process::PerProcess;

/// The number of a QP that the firmware knew is free only once the firmware has reported that it is
/// done with it, for which `qed` itself allows two seconds.
const FIRMWARE_PATIENCE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);

/// What the threads of one process share. The locks are taken in the order of the fields.
#[derive(Default)]
struct Numbers {
    at_reset: OnceLock<AtReset>,
    /// Shared by those who create XRC targets, and held alone while a target's number is claimed.
    /// A domain lists its targets by number, so a second one with the number would unlist the first.
    targets: RwLock<()>,
    /// Shared by the claims, so that holding it alone waits for their spares to go.
    searches: RwLock<()>,
    /// Shared from before a QP is created until its number has been looked up in the claims.
    creations: RwLock<()>,
    claims: Mutex<Claims>,
}

#[derive(Default)]
struct Claims {
    open: Vec<OpenClaim>,
    /// How many have been closed.
    closed: usize,
}

struct OpenClaim {
    /// How many were made before it.
    serial: usize,
    /// The address of the `ibv_device`, and the QP's number there.
    wanted: (usize, u32),
    is_met: bool,
}

impl Claims {
    fn made(&self) -> usize {
        self.closed + self.open.len()
    }
}

impl Numbers {
    fn of_this_process() -> Result<&'static Self> {
        static NUMBERS: PerProcess<Numbers> = PerProcess::empty();
        NUMBERS.get_or_make(|_| Self::default())
    }

    fn claims(&self) -> MutexGuard<'_, Claims> {
        lock(&self.claims)
    }

    /// Whether a new QP has a claimed number. If so, the caller must destroy it without moving it.
    fn meets_claim(&self, new: KernelQp) -> bool {
        let (mut claims, given) = (self.claims(), new.device_and_number());
        let claim = claims.open.iter_mut().find(|claim| claim.wanted == given && !claim.is_met);
        claim.map(|claim| claim.is_met = true).is_some()
    }
}

/// No holder of these locks leaves anything half changed, so poison means nothing.
fn share(lock: &RwLock<()>) -> RwLockReadGuard<'_, ()> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn hold_alone(lock: &RwLock<()>) -> RwLockWriteGuard<'_, ()> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `command` until it gives a QP whose number no other thread has claimed.
///
/// # Safety
/// Each time that `command` succeeds, it has created a QP in `header`, which nothing else uses.
pub unsafe fn create(
    header: *mut ibv_qp,
    is_target: bool,
    mut command: impl FnMut() -> Result<()>,
) -> Result<()> {
    let numbers = Numbers::of_this_process()?;
    let _target = is_target.then(|| share(&numbers.targets));
    let mut attempt = || loop {
        let _creating = share(&numbers.creations);
        command()?;
        // SAFETY: the caller vouches for the QP, and the next command fills the header anew.
        unsafe {
            let new = KernelQp::from_raw(header);
            if !numbers.meets_claim(new) {
                return Result::Ok(());
            }
            new.discard()?;
        }
    };
    let closed_before = numbers.claims().closed;
    attempt().or_else(|error| {
        // The spares of another thread's search may have had the last free numbers.
        if error.errno == libc::ENOMEM && numbers.claims().made() != closed_before {
            let _no_search = hold_alone(&numbers.searches);
            return attempt();
        }
        Err(error)
    })
}

/// What the kernel's RESET does with a number. The first call finds out by trying, with spares made
/// beside `qp`, which takes two free numbers.
pub fn at_reset(qp: KernelQp) -> Result<AtReset> {
    let numbers = Numbers::of_this_process()?;
    if let Some(known) = numbers.at_reset.get() {
        return Ok(*known);
    }
    let (spares, _no_creation) = (Spares::beside(qp)?, hold_alone(&numbers.creations));
    let found = numbers.at_reset.get().map_or_else(|| probe::run(&spares), |known| Ok(*known))?;
    Ok(*numbers.at_reset.get_or_init(|| found))
}

/// While this lives, no other QP of the process keeps the number of the QP that it was made for.
pub struct Claim<'a> {
    numbers: &'static Numbers,
    serial: usize,
    number: u32,
    spares: Spares<'a>,
    _search: RwLockReadGuard<'static, ()>,
    _target: Option<RwLockWriteGuard<'static, ()>>,
}

impl<'a> Claim<'a> {
    /// Comes before the kernel's RESET.
    pub fn new(qp: KernelQp<'a>) -> Result<Self> {
        let (numbers, spares, origin) =
            (Numbers::of_this_process()?, Spares::beside(qp)?, qp.origin());
        let _target = (origin.qp_type == IBV_QPT_XRC_RECV).then(|| hold_alone(&numbers.targets));
        let (_search, mut claims) = (share(&numbers.searches), numbers.claims());
        let serial = claims.made();
        claims.open.try_reserve(1)?;
        claims.open.push(OpenClaim { serial, wanted: qp.device_and_number(), is_met: false });
        Ok(Self { numbers, serial, number: origin.number, spares, _search, _target })
    }

    /// Takes back the number that a RESET freed at `reset_at`. False means that it was not free.
    pub fn take_back(self, reset_at: Instant) -> Result<bool> {
        let search = self.search(reset_at);
        // A thread that was given the number may have yet to say so.
        let _no_creation = (!self.is_met()).then(|| hold_alone(&self.numbers.creations));
        if self.close() { Ok(true) } else { search.map(|()| false) }
    }

    fn search(&self, reset_at: Instant) -> Result<()> {
        // These hold the free numbers below ours, until the search is over.
        let mut lower = Vec::new();
        while !self.is_met() {
            lower.try_reserve(1)?;
            let (waited, creating) = (reset_at.elapsed(), share(&self.numbers.creations));
            let spare = self.spares.create().map(|it| (self.numbers.meets_claim(it.qp()), it));
            drop(creating);
            let miss = match spare {
                Ok((true, _claimed)) => continue,
                Ok((false, spare)) if spare.number() < self.number => {
                    lower.push(spare.parked()?);
                    continue;
                }
                Ok((false, higher)) => higher.parked().map(drop),
                // On a full card, creation fails until our own number is free.
                Err(error) => Err(error),
            };
            if waited >= FIRMWARE_PATIENCE {
                return miss;
            }
            // Another process can take the number during a pause, so they grow slowly.
            thread::sleep(SHORTEST_PAUSE.max(waited / 8));
        }
        Ok(())
    }

    fn is_met(&self) -> bool {
        self.numbers.claims().open.iter().any(|claim| claim.serial == self.serial && claim.is_met)
    }

    /// Returns whether it was met.
    fn close(&self) -> bool {
        let mut claims = self.numbers.claims();
        let at = claims.open.iter().position(|claim| claim.serial == self.serial);
        claims.closed += usize::from(at.is_some());
        at.is_some_and(|at| claims.open.swap_remove(at).is_met)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
