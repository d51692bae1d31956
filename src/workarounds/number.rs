//! Keeping a QP's number through the kernel's RESET.
//!
//! Packets and doorbells name a QP by its number. Linux frees the number of a RoCE QP that goes to
//! RESET (`qed_roce_modify_qp`), though the QP goes on using it. The next QP of any process then gets
//! the same number, and one of the two stops working. Marvell's driver keeps the number.
//!
//! Two more facts let us take the number back. Linux gives out the lowest free number
//! (`qed_rdma_bmap_alloc_id`), and it frees none for a QP that is destroyed in RESET
//! (`qed_roce_destroy_qp`). So for a QP with number 6, when 2 and 4 are free, [`keep`] does this:
//!
//! 1. It creates [spares](super::spare) until one gets a number above 6, and destroys that one. The
//!    others now hold 2 and 4. If a limit forbids a spare, it gives up, with the QP unchanged.
//! 2. It has the kernel reset the QP, which frees 6.
//! 3. It creates a spare, which gets 6, and destroys it in RESET. Now 6 is taken, and only our QP has it.
//! 4. It destroys the spares that hold 2 and 4, and these numbers are free again.
//!
//! Another thread may create a QP between steps 2 and 3, and be given 6. So the resetting thread
//! first makes a *claim* to the number. Whichever thread is given a claimed number does step 3, and
//! then creates another QP. Only another process can still take the number, which gives [`TAKEN`].

use std::ops::Deref;
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::thread;
use std::time::{Duration, Instant};

use rdma_core_sys::verbs::{IBV_QPT_XRC_RECV, ibv_qp};

use super::probe::{self, AtReset};
use super::spare::{Spare, Spares};
use crate::kernel::qp::KernelQp;
use crate::os::cpu::this_thread;
use crate::os::error::{Error, Result, require};
use crate::os::lock::{Lock, LockMode, Patience, Stuck};
use crate::os::per_process::PerProcess;

pub const TAKEN: Error = Error {
    errno: libc::EBUSY,
    reason: "the kernel freed the QP's number, and another QP has it; create a new QP",
};

/// The low half of a QP's number is its icid, and a port's icids end at 16,384.
const CROWDED_ICID: u16 = 8192;
/// The number of a QP that was connected is free only when the firmware reports that it is done
/// with the QP (`qed_roce_free_real_icid`). The kernel allows two seconds for that (`qed_roce_stop`).
const FIRMWARE_PATIENCE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);

/// What the threads of one process share. The locks are taken in the order of the fields.
struct Numbers {
    at_reset: OnceLock<AtReset>,
    /// Shared by threads that create an XRC target, and held alone while a target's number is
    /// claimed. A new target with that number would take the old one's place in its domain's list.
    targets: RwLock<()>,
    /// Shared by the claims. A thread holds it alone to wait until their spares have gone.
    searches: RwLock<()>,
    /// Shared from before a QP is created until its number has been looked up in the claims.
    creations: RwLock<()>,
    claims: Lock<Claims>,
}

#[derive(Default)]
struct Claims {
    open: Vec<OpenClaim>,
    /// How many claims have been closed.
    closed: usize,
    /// The threads that have a [`Visit`].
    visitors: Vec<usize>,
}

struct OpenClaim {
    /// How many claims were made before it.
    serial: usize,
    /// The address of the `ibv_device`, and the QP's number there.
    wanted: (usize, u32),
    /// Some thread has been given the number, and has left it taken.
    is_met: bool,
}

impl Claims {
    fn made(&self) -> usize {
        self.closed + self.open.len()
    }
}

/// A thread's use of the process's [`Numbers`].
///
/// A signal handler may call `exit` in the middle of a verb, and an `atexit` function may then create
/// a QP. It would wait for ever for the locks of its own interrupted verb, so it is refused a visit.
struct Visit(&'static Numbers);

impl Visit {
    fn begin() -> Result<Self> {
        static NUMBERS: PerProcess<Numbers> = PerProcess::empty();
        let numbers = NUMBERS.get_or_make(|_| Numbers::new())?;
        let mut claims = numbers.claims.lock(Patience::Endless)?;
        require(!claims.visitors.contains(&this_thread()), Stuck.into())?;
        claims.visitors.try_reserve(1)?;
        claims.visitors.push(this_thread());
        Ok(Self(numbers))
    }
}

impl Deref for Visit {
    type Target = Numbers;

    fn deref(&self) -> &Numbers {
        self.0
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.with_claims(|claims| claims.visitors.retain(|thread| *thread != this_thread()));
    }
}

impl Numbers {
    fn new() -> Self {
        let (at_reset, targets, searches, creations) = Default::default();
        let claims = Lock::new(Claims::default(), LockMode::any_thread());
        Self { at_reset, targets, searches, creations, claims }
    }

    /// A visitor always gets the lock, as it has not interrupted a holder.
    fn with_claims<T: Default>(&self, work: impl FnOnce(&mut Claims) -> T) -> T {
        self.claims.lock(Patience::Endless).map(|mut claims| work(&mut claims)).unwrap_or_default()
    }

    /// What the kernel's RESET does with a number. The first call that succeeds finds out.
    fn probe(&self, spares: &Spares) -> Result<AtReset> {
        let _no_creation = self.at_reset.get().is_none().then(|| hold_alone(&self.creations));
        let found = self.at_reset.get().map_or_else(|| probe::run(spares), |known| Ok(*known))?;
        Ok(*self.at_reset.get_or_init(|| found))
    }

    /// Whether a new QP has a claimed number. If so, the caller must destroy it without moving it.
    fn meets_claim(&self, new: KernelQp) -> bool {
        let is_it =
            |claim: &&mut OpenClaim| claim.wanted == new.device_and_number() && !claim.is_met;
        self.with_claims(|claims| claims.open.iter_mut().find(is_it).map(|it| it.is_met = true))
            .is_some()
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
    let numbers = match Visit::begin() {
        // The process is ending, so no claim matters.
        Err(error) if error == Stuck.into() => return command(),
        visit => visit?,
    };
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
    let closed_before = numbers.with_claims(|claims| claims.closed);
    attempt().or_else(|error| {
        // The spares of another thread's search may have had the last free numbers.
        if error.errno == libc::ENOMEM
            && numbers.with_claims(|claims| claims.made()) != closed_before
        {
            let _no_search = hold_alone(&numbers.searches);
            return attempt();
        }
        Err(error)
    })
}

/// The probe needs two free numbers, and by the time that a QP is first reused there may be none. So
/// it runs early if the number of `new` shows that half of the port's are taken.
pub fn probe_if_crowded(new: KernelQp) {
    if new.number() as u16 >= CROWDED_ICID
        && let Ok(numbers) = Visit::begin()
        && numbers.at_reset.get().is_none()
    {
        let _ = Spares::beside(new).and_then(|spares| numbers.probe(&spares));
    }
}

/// Runs `reset`, which has the kernel reset `qp`, and takes the QP's number back.
///
/// If this fails after the RESET, `freed_at` has the time of that, and a later call tries again.
pub fn keep(
    qp: KernelQp,
    freed_at: &mut Option<Instant>,
    reset: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let numbers = Visit::begin()?;
    if numbers.at_reset.get() == Some(&AtReset::Kept) {
        return reset().map(|()| *freed_at = None);
    }
    let spares = Spares::beside(qp)?;
    // On a full port nothing can be created before the RESET, and our number is then the only one.
    let unless_full = |error| if spares.is_port_full(error) { Ok(()) } else { Err(error) };
    match numbers.probe(&spares) {
        Ok(AtReset::Kept) => return reset().map(|()| *freed_at = None),
        answer => answer.map(drop).or_else(unless_full)?,
    }
    let mut claim = Claim::new(&numbers, qp, &spares)?;
    claim.hold_lower_numbers().or_else(unless_full)?;
    reset()?;
    let search = claim.search(*freed_at.get_or_insert_with(Instant::now));
    if !claim.close() {
        // The probe had no answer if the port was full, and the number may never have been freed.
        search.and_then(|()| require(numbers.probe(&spares)? == AtReset::Kept, TAKEN))?;
    }
    *freed_at = None;
    Ok(())
}

/// While a claim lives, no other QP of the process keeps the number that it is for.
struct Claim<'a> {
    numbers: &'a Numbers,
    serial: usize,
    number: u32,
    spares: &'a Spares<'a>,
    /// These hold the free numbers below ours.
    lower: Vec<Spare<'a>>,
    _search: RwLockReadGuard<'a, ()>,
    _target: Option<RwLockWriteGuard<'a, ()>>,
}

impl<'a> Claim<'a> {
    fn new(numbers: &'a Numbers, qp: KernelQp, spares: &'a Spares) -> Result<Self> {
        let _target = (qp.qp_type() == IBV_QPT_XRC_RECV).then(|| hold_alone(&numbers.targets));
        let (_search, mut claims) =
            (share(&numbers.searches), numbers.claims.lock(Patience::Endless)?);
        let serial = claims.made();
        claims.open.try_reserve(1)?;
        claims.open.push(OpenClaim { serial, wanted: qp.device_and_number(), is_met: false });
        Ok(Self { numbers, serial, number: qp.number(), spares, lower: vec![], _search, _target })
    }

    /// Creates spares until the claim is met, or one gets a higher number than ours.
    fn hold_lower_numbers(&mut self) -> Result<()> {
        while !self.is_met() {
            self.lower.try_reserve(1)?;
            let _creating = share(&self.numbers.creations);
            let spare = self.spares.create()?;
            if self.numbers.meets_claim(spare.qp()) {
                continue;
            }
            let spare = spare.parked()?;
            if spare.number() > self.number {
                break;
            }
            self.lower.push(spare);
        }
        Ok(())
    }

    /// Tries for the number until the claim is met, or the firmware has had time to let go of it.
    fn search(&mut self, freed_at: Instant) -> Result<()> {
        loop {
            let (waited, attempt) = (freed_at.elapsed(), self.hold_lower_numbers());
            if self.is_met() || waited >= FIRMWARE_PATIENCE {
                return attempt;
            }
            // Another process can take the number during a pause, so the pauses grow slowly.
            thread::sleep(SHORTEST_PAUSE.max(waited / 8));
        }
    }

    fn is_met(&self) -> bool {
        let is_it = |claim: &OpenClaim| claim.serial == self.serial && claim.is_met;
        self.numbers.with_claims(|claims| claims.open.iter().any(is_it))
    }

    /// Returns whether the claim was met.
    fn close(self) -> bool {
        // A thread that was given the number may have yet to say so.
        let _no_creation = (!self.is_met()).then(|| hold_alone(&self.numbers.creations));
        self.withdraw()
    }

    fn withdraw(&self) -> bool {
        self.numbers.with_claims(|claims| {
            let at = claims.open.iter().position(|claim| claim.serial == self.serial);
            claims.closed += usize::from(at.is_some());
            at.is_some_and(|at| claims.open.swap_remove(at).is_met)
        })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
