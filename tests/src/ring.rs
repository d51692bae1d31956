//! The NIC's side of a CQ ring, and the kernel's side of a recovery record.
#![allow(unsafe_code)]

use std::arch::x86_64::_mm_clflush;
use std::sync::atomic::{Ordering, fence};

use qedr_client::{Context, Cq, Qp};
use qedr_emu_api::{CqInfo, QpInfo};
use qedr_hsi::*;
use zerocopy::transmute;

use crate::waiting::wait_until;

const CACHE_LINE_BYTES: usize = 64;
const FLAGS_OFFSET: usize = std::mem::offset_of!(RdmaCqeCommon, flags);

pub fn qp_info(qp: &Qp) -> QpInfo {
    // SAFETY: the QP and its context are alive.
    unsafe { qedr_emu_api::qp((*qp.context().raw()).cmd_fd, (*qp.raw()).handle) }.unwrap()
}

pub fn doorbell_page(context: &Context) -> std::ops::Range<u64> {
    // SAFETY: the context is alive.
    qedr_emu_api::doorbell_page(unsafe { (*context.raw()).cmd_fd }).unwrap()
}

/// The producer count that the kernel would replay for a QP's SQ.
pub fn recovery_record(qp: &Qp) -> u16 {
    let record = qp_info(qp).sq.unwrap().record.unwrap() as *const RdmaPwmVal16Data;
    // SAFETY: the record is mapped while the QP lives, and x86-64 can read whatever it can write.
    unsafe { record.read_volatile() }.value.get()
}

/// A CQE without its toggle bit.
#[derive(Clone, Copy)]
pub struct Cqe(pub RdmaCqeResponder);

impl Cqe {
    /// Completes sends until `count` have been completed in all.
    pub fn sends(qp: &Qp, count: u16) -> Self {
        let qp_handle = qp_info(qp).cqe_handle.into();
        Self(transmute!(RdmaCqeRequester { qp_handle, ..Default::default() })).until(count)
    }

    /// The same CQE of sends, with another count.
    pub fn until(self, count: u16) -> Self {
        Self(transmute!(RdmaCqeRequester { sq_cons: count.into(), ..transmute!(self.0) }))
    }

    /// Completes one receive of an RQ.
    pub fn receive(qp: &Qp, length: u32) -> Self {
        Self(RdmaCqeResponder {
            qp_handle: qp_info(qp).cqe_handle.into(),
            length: length.into(),
            flags: RdmaCqeFlags::default().with_cqe_type(RdmaCqeType::RESPONDER_RQ),
            ..Default::default()
        })
    }

    /// Completes one receive of an SRQ.
    pub fn shared_receive(qp: &Qp, id: u64) -> Self {
        let flags = RdmaCqeFlags::default().with_cqe_type(RdmaCqeType::RESPONDER_SRQ);
        Self(RdmaCqeResponder { srq_wr_id: id.into(), flags, ..Self::receive(qp, 8).0 })
    }

    /// Completes one receive of the XRC SRQ with this number.
    pub fn xrc_receive(srq_number: u32, id: u64) -> Self {
        Self(RdmaCqeResponder {
            srq_wr_id: id.into(),
            rq_cons_or_srq_id: (srq_number as u16).into(),
            flags: RdmaCqeFlags::default().with_cqe_type(RdmaCqeType::RESPONDER_XRC_SRQ),
            ..Default::default()
        })
    }

    /// Flushes an RQ until `count` receives have been completed in all.
    pub fn receives_flushed(qp: &Qp, count: u16) -> Self {
        Self(RdmaCqeResponder {
            rq_cons_or_srq_id: count.into(),
            status: RdmaCqeResponderStatusEnum::WORK_REQUEST_FLUSHED_ERR,
            ..Self::receive(qp, 0).0
        })
    }

    /// With the firmware's status code.
    pub fn status(self, code: u8) -> Self {
        Self(RdmaCqeResponder { status: RdmaCqeResponderStatusEnum(code), ..self.0 })
    }
}

/// Follows a CQ from its first CQE.
pub struct CqRing {
    _cq: Cq,
    pub info: CqInfo,
    produced: usize,
    is_cold: bool,
}

impl CqRing {
    pub fn of(cq: &Cq) -> Self {
        // SAFETY: the CQ and its context are alive.
        let info = unsafe { qedr_emu_api::cq((*(*cq.raw()).context).cmd_fd, (*cq.raw()).handle) };
        Self { _cq: cq.clone(), info: info.unwrap(), produced: 0, is_cold: false }
    }

    /// From now on [`push`](Self::push) flushes each CQE from the CPU's caches.
    pub fn make_cold(&mut self) {
        self.is_cold = true;
    }

    /// Flushes the whole ring from the CPU's caches.
    pub fn flush(&self) {
        let qedr_emu_api::RingInfo { address, bytes } = self.info.ring;
        for line in (address..address + bytes).step_by(CACHE_LINE_BYTES) {
            // SAFETY: `_cq` keeps the ring mapped.
            unsafe { _mm_clflush(line as *const u8) };
        }
    }

    /// The count in the last doorbell.
    pub fn consumed(&self) -> u32 {
        let record = self.info.record.expect("the kernel has recovery");
        // SAFETY: `_cq` keeps the record mapped.
        unsafe { (record as *const RdmaPwmVal32Data).read_volatile() }.value.get()
    }

    /// How many more CQEs the NIC could write.
    pub fn known_room(&self) -> u32 {
        self.info.slots - 1 - (self.produced as u32).wrapping_sub(self.consumed())
    }

    /// A copy of the ring, while the NIC writes nothing.
    pub fn bytes(&self) -> Vec<u8> {
        let qedr_emu_api::RingInfo { address, bytes } = self.info.ring;
        // SAFETY: `_cq` keeps the ring mapped.
        unsafe { std::slice::from_raw_parts(address as *const u8, bytes as usize) }.to_vec()
    }

    /// The next slot, and the toggle bit that makes it valid.
    fn advance(&mut self) -> (*mut RdmaCqeResponder, bool) {
        let slots = self.info.ring.bytes as usize / CQE_BYTES;
        let (lap, index) = (self.produced / slots, self.produced % slots);
        self.produced += 1;
        ((self.info.ring.address as *mut RdmaCqeResponder).wrapping_add(index), lap % 2 == 0)
    }

    /// Writes a CQE in place of an inert NIC.
    pub fn push(&mut self, Cqe(cqe): Cqe) {
        let (slot, toggle) = self.advance();
        // SAFETY: the slot is inside the ring, which `_cq` keeps mapped.
        unsafe {
            slot.write_volatile(RdmaCqeResponder {
                flags: cqe.flags.with_toggle_bit(!toggle),
                ..cqe
            });
            fence(Ordering::Release);
            slot.cast::<RdmaCqeFlags>()
                .add(FLAGS_OFFSET)
                .write_volatile(cqe.flags.with_toggle_bit(toggle));
            if self.is_cold {
                _mm_clflush(slot.cast());
            }
        }
    }

    /// Waits for the NIC's next CQE without polling the CQ.
    pub fn await_next(&mut self) -> Cqe {
        let (slot, toggle) = self.advance();
        // SAFETY: the slot is inside the ring, which `_cq` keeps mapped.
        let read = || unsafe { slot.read_volatile() };
        wait_until(|| read().flags.toggle_bit() == toggle);
        fence(Ordering::Acquire);
        Cqe(read())
    }

    /// Waits for the CQE of a CQ's one QP that completes `count` sends in all.
    pub fn await_sends(&mut self, count: u64) {
        let sq_cons = |Cqe(cqe)| -> RdmaCqeRequester { transmute!(cqe) };
        while sq_cons(self.await_next()).sq_cons.get() != count as u16 {}
    }
}
