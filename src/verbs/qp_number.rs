//! Keeping an RC QP's number through RESET.
//!
//! On RoCE, `qed` frees the number of a QP that goes to RESET, and the QP goes on using it. So the
//! next QP of any process gets the same one, and the NIC has one context for the two.
//!
//! `qed` gives out the lowest free number, and frees none for a QP that is destroyed in RESET. So
//! we create spare QPs until one has our number, and destroy that as it is. Our QP then waits in
//! the kernel's INIT, where destroying it, or the death of the process, frees the number once.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use super::kernel::command;
use super::object::{Blank, Body, Object};
use crate::error::{Error, Result, require};
use crate::hw::pages::Pages;

const TO_INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
const TAKEN: Error = Error {
    errno: libc::EBUSY,
    reason: "RESET freed the QP's number, and it cannot be had back; create a new QP",
};

/// How hard to try. The number of a QP that was connected is free only once the firmware has
/// reported that it is done with it, for which `qed` itself allows two seconds.
struct Effort {
    most_spares: usize,
    patience: Duration,
}

/// Little, as many programs reset a QP only to destroy it.
const AT_RESET: Effort = Effort { most_spares: 16, patience: Duration::from_millis(2) };
const AT_INIT: Effort = Effort { most_spares: usize::MAX, patience: Duration::from_secs(2) };

#[derive(Clone, Copy, Default, PartialEq)]
enum Claim {
    /// The number is the QP's, and the kernel's state is the program's.
    #[default]
    Held,
    /// The number is the QP's again. The kernel's state is INIT, and the program's is RESET.
    Parked,
    /// The QP is in RESET, and its number is free or another's. The kernel must not hear of it.
    Lost,
}

#[derive(Default)]
pub struct Number(Mutex<Claim>);

impl Number {
    /// Has the kernel change `qp`, which the program knows to be in the state `before`.
    pub fn modify(
        &self,
        qp: Object<impl QpBody>,
        before: ibv_qp_state,
        attributes: &ibv_qp_attr,
        mask: u32,
    ) -> Result<()> {
        let mut claim = self.claim();
        let after = if mask & IBV_QP_STATE != 0 { attributes.qp_state } else { before };
        if *claim == Claim::Held {
            tell_kernel(qp, attributes, mask)?;
            if after == IBV_QPS_RESET && Origin::of(qp).qp_type == IBV_QPT_RC {
                *claim = take_back(qp, &AT_RESET);
            }
            return Ok(());
        }
        if after == IBV_QPS_RESET && mask & !IBV_QP_STATE == 0 {
            return Ok(());
        }
        let not_from_reset = Error::invalid("RESET leads only to INIT, with its three attributes");
        require(after == IBV_QPS_INIT && mask == TO_INIT, not_from_reset)?;
        if *claim == Claim::Lost {
            *claim = take_back(qp, &AT_INIT);
        }
        require(*claim != Claim::Lost, TAKEN)?;
        tell_kernel(qp, attributes, mask).map(|()| *claim = Claim::Held)
    }

    /// Has `kernel` fill `attributes`, and puts the program's state in them.
    pub fn query(
        &self,
        attributes: &mut ibv_qp_attr,
        kernel: impl FnOnce(&mut ibv_qp_attr) -> Result<()>,
    ) -> Result<()> {
        let claim = self.claim();
        kernel(attributes)?;
        if *claim == Claim::Parked {
            (attributes.qp_state, attributes.cur_qp_state) = (IBV_QPS_RESET, IBV_QPS_RESET);
        }
        Ok(())
    }

    fn claim(&self) -> MutexGuard<'_, Claim> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The body of any object that the kernel knows as a QP.
pub trait QpBody: Body<Public = ibv_qp> {}

impl<B: Body<Public = ibv_qp>> QpBody for B {}

pub fn tell_kernel(qp: Object<impl QpBody>, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
    // SAFETY: an `Object` is live.
    unsafe { modify_raw(qp.public(), attributes, mask) }
}

/// # Safety
/// `qp` is a header that the kernel has filled, and has not destroyed.
unsafe fn modify_raw(qp: *mut ibv_qp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
    let mut command = Command::<ib_uverbs_modify_qp>::default();
    let attributes = std::ptr::from_ref(attributes).cast_mut();
    // SAFETY: the caller vouches for the QP, and the attributes are only read.
    unsafe { command!(ibv_cmd_modify_qp(qp, attributes, mask as c_int; command)) }
}

fn in_init() -> ibv_qp_attr {
    ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() }
}

fn take_back(qp: Object<impl QpBody>, effort: &Effort) -> Claim {
    let mut pause = Duration::from_micros(250);
    loop {
        match search(qp, effort.most_spares) {
            Ok(true) => break,
            // The pauses double, so their sum is within the patience.
            Ok(false) if pause * 2 <= effort.patience => thread::sleep(pause),
            _ => return Claim::Lost,
        }
        pause *= 2;
    }
    // If this fails, the QP is as it was when new.
    tell_kernel(qp, &in_init(), TO_INIT).map_or(Claim::Held, |()| Claim::Parked)
}

/// Takes the QP's number, or finds that it is not free.
fn search(qp: Object<impl QpBody>, most_spares: usize) -> Result<bool> {
    let (wanted, ring) = (Origin::of(qp).number, Pages::zeroed(1)?);
    let mut lower = Vec::new();
    while lower.len() < most_spares {
        lower.try_reserve(1)?;
        let mut spare = Spare::new(qp, &ring)?;
        let number = spare.blank.header().public.qp_base.qp_num;
        if number >= wanted {
            spare.frees_its_number = number != wanted;
            return Ok(number == wanted);
        }
        lower.push(spare);
    }
    Err(TAKEN)
}

/// What a QP was created with and given.
struct Origin {
    qp_type: ibv_qp_type,
    number: u32,
    pd: *mut ibv_pd,
    cq: *mut ibv_cq,
}

impl Origin {
    fn of(qp: Object<impl QpBody>) -> Self {
        let qp = qp.public();
        // SAFETY: an `Object` is live, and these fields never change.
        unsafe {
            Self { qp_type: (*qp).qp_type, number: (*qp).qp_num, pd: (*qp).pd, cq: (*qp).send_cq }
        }
    }
}

struct NoQueues;

impl Body for NoQueues {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

/// A QP that only the kernel knows. The NIC never hears of it, as it does not reach RTR.
struct Spare {
    blank: Blank<NoQueues>,
    frees_its_number: bool,
}

impl Spare {
    fn new(beside: Object<impl QpBody>, ring: &Pages) -> Result<Self> {
        let (Origin { pd, cq, .. }, blank) = (Origin::of(beside), Blank::<NoQueues>::new()?);
        let mut wanted = ibv_qp_init_attr_ex {
            comp_mask: IBV_QP_INIT_ATTR_PD,
            qp_type: IBV_QPT_RC,
            cap: ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, ..Default::default() },
            pd,
            send_cq: cq,
            recv_cq: cq,
            ..Default::default()
        };
        let (at, bytes) = (ring.address(), ring.bytes() as u64);
        let driver = qedr_create_qp_ureq {
            sq_addr: at,
            sq_len: bytes,
            rq_addr: at,
            rq_len: bytes,
            ..Default::default()
        };
        let mut command = Command::<ib_uverbs_create_qp, _> { driver, ..Default::default() };
        let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
        let (context, header) = (beside.context(), blank.raw_header());
        // SAFETY: a live QP keeps its PD and CQ alive, and the header is blank.
        unsafe { command!(ibv_cmd_create_qp_ex(context, header, &mut wanted; command, response)) }?;
        Ok(Self { blank, frees_its_number: true })
    }

    /// # Safety
    /// Nothing uses the spare afterwards.
    unsafe fn destroy(&mut self) -> Result<()> {
        // SAFETY: the kernel filled the header in `new`, and only this destroys it.
        unsafe {
            if self.frees_its_number {
                // A failure costs one number, but a QP left behind would keep the PD too.
                let _ = modify_raw(self.blank.public(), &in_init(), TO_INIT);
            }
            command!(ibv_cmd_destroy_qp(self.blank.public()))
        }
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: it is being dropped. If the kernel refuses, it raises no event that names the
        // header, and destroys the QP with the context.
        let _ = unsafe { self.destroy() };
    }
}
