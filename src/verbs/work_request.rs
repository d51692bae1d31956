//! Work requests, as entry points receive them.
//!
//! The man pages have a program keep a list unchanged, and readable, for the length of the call:
//! each `next` is NULL or another request, `sg_list` has `num_sge` entries, and the address of an
//! inline SGE is a pointer to its bytes. Safe code cannot make the types here, so they stand for that.

use std::cell::Cell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::{ptr, slice};

use qedr_hsi::{Be32, MAX_SGES};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::outcome::refused_on_data_path;
use crate::os::error::Refusal;
use crate::queue::request::{Opcode, Operation, Payload, Remote, Request, refuse};

/// The program's array of `count` items, which may be NULL if it is empty.
///
/// # Safety
/// Unless it is NULL or over `limit`, the array is readable and unchanged for `'a`.
#[inline(always)]
pub(super) unsafe fn array<'a, T>(
    start: *const T,
    count: usize,
    (limit, too_many): (usize, Refusal),
) -> Result<&'a [T], Refusal> {
    if count == 0 {
        Ok(&[])
    } else if count > limit {
        refuse(too_many)
    } else if start.is_null() {
        refuse(Refusal::NullPointer)
    } else {
        // SAFETY: this is the case that the caller vouches for.
        Ok(unsafe { slice::from_raw_parts(start, count) })
    }
}

pub(super) const SGE_LIMIT: (usize, Refusal) = (MAX_SGES, Refusal::SgeCount);

#[repr(transparent)]
pub struct SendWr(ibv_send_wr);

impl SendWr {
    /// # Safety
    /// For as long as the result lives, `wr` is the head of a list such as a program may post.
    #[inline(always)]
    pub unsafe fn new<'a>(wr: *const ibv_send_wr) -> &'a Self {
        // SAFETY: the caller's promise, and this type is nothing but the C one.
        unsafe { &*wr.cast() }
    }

    #[inline(always)]
    pub fn next(&self) -> Option<&Self> {
        // SAFETY: `next` is NULL or a request of the same list.
        unsafe { self.0.next.cast::<Self>().as_ref() }
    }

    #[inline(always)]
    pub fn opcode(&self) -> ibv_wr_opcode {
        self.0.opcode
    }

    #[inline(always)]
    pub fn has_flag(&self, flag: ibv_send_flags) -> bool {
        self.0.send_flags & flag != 0
    }

    /// A negative count becomes one that is too large.
    #[inline(always)]
    pub fn sges(&self) -> Result<&[ibv_sge], Refusal> {
        // SAFETY: `sg_list` has `num_sge` entries.
        unsafe { array(self.0.sg_list, self.0.num_sge as usize, SGE_LIMIT) }
    }

    #[inline(always)]
    pub fn has_one_sge(&self) -> bool {
        self.0.num_sge == 1
    }

    /// Reads just the fields that its opcode uses, as a program need not have set the others.
    #[inline(always)]
    pub fn request<'a>(&self, payload: Payload<'a>) -> Result<Request<'a>, Refusal> {
        let wr = &self.0;
        // SAFETY: each member of these unions is plain integers.
        let (rdma, atomic, imm_or_inv_rkey, xrc) =
            unsafe { (&wr.wr.rdma, &wr.wr.atomic, &wr.__bindgen_anon_1.imm_data, &wr.qp_type.xrc) };
        let bare = |opcode| Operation { opcode, ..Operation::default() };
        let rdma = |opcode| {
            let remote = Remote { address: rdma.remote_addr, rkey: rdma.rkey };
            Operation { remote, ..bare(opcode) }
        };
        let on_word = |opcode, compare, swap_or_add| {
            let remote = Remote { address: atomic.remote_addr, rkey: atomic.rkey };
            Operation { remote, compare, swap_or_add, ..bare(opcode) }
        };
        let with_imm = |operation| {
            let immediate: Be32 = transmute!(*imm_or_inv_rkey);
            Operation { imm_or_inv_rkey: immediate.get(), ..operation }
        };
        let operation = match wr.opcode {
            IBV_WR_SEND => bare(Opcode::Send),
            IBV_WR_SEND_WITH_IMM => with_imm(bare(Opcode::SendWithImm)),
            IBV_WR_SEND_WITH_INV => {
                Operation { imm_or_inv_rkey: *imm_or_inv_rkey, ..bare(Opcode::SendWithInv) }
            }
            IBV_WR_RDMA_WRITE => rdma(Opcode::Write),
            IBV_WR_RDMA_WRITE_WITH_IMM => with_imm(rdma(Opcode::WriteWithImm)),
            IBV_WR_RDMA_READ => rdma(Opcode::Read),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                on_word(Opcode::CompareSwap, atomic.compare_add, atomic.swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => on_word(Opcode::FetchAdd, 0, atomic.compare_add),
            _ => return refuse(Refusal::UnknownOpcode),
        };
        let (wr_id, flags, remote_srq) = (wr.wr_id, wr.send_flags, xrc.remote_srqn);
        Ok(Request { wr_id, operation, payload, flags, remote_srq })
    }
}

/// Whether the opcode is a send or a write.
#[inline(always)]
pub(super) fn takes_inline_data(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_RDMA_WRITE..=IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV)
}

#[repr(transparent)]
pub struct RecvWr(ibv_recv_wr);

impl RecvWr {
    #[inline(always)]
    pub fn next(&self) -> Option<&Self> {
        // SAFETY: `next` is NULL or a request of the same list.
        unsafe { self.0.next.cast::<Self>().as_ref() }
    }

    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    pub fn sges(&self) -> Result<&[ibv_sge], Refusal> {
        // SAFETY: `sg_list` has `num_sge` entries.
        unsafe { array(self.0.sg_list, self.0.num_sge as usize, SGE_LIMIT) }
    }
}

/// Where a post says which request it stopped at.
#[repr(transparent)]
pub struct BadWr<'a, Wr>(Option<&'a Cell<*const Wr>>, PhantomData<&'a Wr>);

impl<Wr> BadWr<'_, Wr> {
    /// Programs that grew up with the stock provider may look here after a success too.
    #[inline(always)]
    pub fn accept(self) -> c_int {
        self.0.inspect(|bad| bad.set(ptr::null()));
        0
    }

    /// Returns the verb's result.
    #[inline(always)]
    pub fn answer_as(self, verb: &str, last: &Wr, outcome: Result<(), Refusal>) -> c_int {
        let Err(refusal) = outcome else { return self.accept() };
        self.0.inspect(|bad| bad.set(last));
        refused_on_data_path(verb, refusal)
    }
}

impl BadWr<'_, SendWr> {
    /// A batch has no such place.
    pub const OF_BATCH: Self = Self(None, PhantomData);

    #[inline(always)]
    pub fn answer(self, last: &SendWr, outcome: Result<(), Refusal>) -> c_int {
        let verb = if self.0.is_some() { "ibv_post_send" } else { "ibv_wr_complete" };
        self.answer_as(verb, last, outcome)
    }
}
