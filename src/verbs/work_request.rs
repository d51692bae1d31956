//! Work requests, as entry points receive them.
//!
//! The man pages have a program keep a list unchanged, and readable, for the length of the call:
//! each `next` is NULL or another request, `sg_list` has `num_sge` entries, and the address of an
//! inline SGE is a pointer to its bytes. Only C can make the types here, so they stand for that.

use std::cell::Cell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::{ptr, slice};

use qedr_hsi::{Be32, MAX_SGES};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::outcome::refused;
use crate::os::error::Refusal;
use crate::queue::request::{Operation, Remote, Request, refuse};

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
    pub fn is_inline(&self) -> bool {
        self.0.send_flags & IBV_SEND_INLINE != 0
    }

    /// A negative count becomes one that is too large.
    #[inline(always)]
    pub fn sges(&self) -> Result<Sges<'_>, Refusal> {
        // SAFETY: `sg_list` has `num_sge` entries.
        unsafe { array(self.0.sg_list, self.0.num_sge as usize, SGE_LIMIT) }.map(Sges)
    }

    #[inline(always)]
    pub fn only_sge(&self) -> Option<OnlySge<'_>> {
        // SAFETY: `sg_list` has the one entry.
        if self.0.num_sge == 1 { unsafe { self.0.sg_list.as_ref() }.map(OnlySge) } else { None }
    }

    /// `opcode` is the request's own. As a constant, it folds the match away.
    #[inline(always)]
    pub fn request(&self, opcode: ibv_wr_opcode) -> Result<Request, Refusal> {
        let wr = &self.0;
        // SAFETY: each member of these unions is plain integers.
        let (rdma, atomic, imm_or_inv_rkey, xrc) =
            unsafe { (&wr.wr.rdma, &wr.wr.atomic, &wr.__bindgen_anon_1.imm_data, &wr.qp_type.xrc) };
        let remote = || Remote { address: rdma.remote_addr, rkey: rdma.rkey };
        let word = || Remote { address: atomic.remote_addr, rkey: atomic.rkey };
        let immediate = || -> Be32 { transmute!(*imm_or_inv_rkey) };
        let operation = match opcode {
            IBV_WR_SEND => Operation::send(),
            IBV_WR_SEND_WITH_IMM => Operation::send_with_imm(immediate()),
            IBV_WR_SEND_WITH_INV => Operation::send_with_inv(*imm_or_inv_rkey),
            IBV_WR_RDMA_WRITE => Operation::write(remote()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Operation::write_with_imm(remote(), immediate()),
            IBV_WR_RDMA_READ => Operation::read(remote()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                Operation::compare_swap(word(), atomic.compare_add, atomic.swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::fetch_add(word(), atomic.compare_add),
            _ => return refuse(Refusal::UnknownOpcode),
        };
        Ok(Request {
            wr_id: wr.wr_id,
            operation,
            flags: wr.send_flags,
            remote_srq: xrc.remote_srqn,
        })
    }
}

/// A [`SendWr`]'s SGEs.
#[derive(Clone, Copy)]
pub struct Sges<'a>(&'a [ibv_sge]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct OnlySge<'a>(&'a ibv_sge);

impl<'a> OnlySge<'a> {
    #[inline(always)]
    pub fn length(self) -> usize {
        self.0.length as usize
    }

    #[inline(always)]
    pub fn list(self) -> Sges<'a> {
        Sges(slice::from_ref(self.0))
    }
}

impl<'a> Sges<'a> {
    #[inline(always)]
    pub fn all(self) -> &'a [ibv_sge] {
        self.0
    }

    /// The bytes of each, if it has at most `limit`.
    ///
    /// # Safety
    /// The request is flagged inline, and its opcode takes inline data.
    #[inline(always)]
    pub unsafe fn inline_pieces(
        self,
        limit: usize,
    ) -> impl Iterator<Item = Result<&'a [u8], Refusal>> {
        self.0.iter().map(move |sge| {
            let start = ptr::with_exposed_provenance(sge.addr as usize);
            // SAFETY: the SGE is an inline one, so its address is a pointer to its bytes.
            unsafe { array(start, sge.length as usize, (limit, Refusal::InlineTooLong)) }
        })
    }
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

    #[inline(always)]
    pub fn only_sge(&self) -> Option<&ibv_sge> {
        // SAFETY: `sg_list` has the one entry.
        if self.0.num_sge == 1 { unsafe { self.0.sg_list.as_ref() } } else { None }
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

    #[cold]
    #[inline(never)]
    pub fn refuse_at(self, verb: &str, request: &Wr, refusal: Refusal) -> c_int {
        self.0.inspect(|bad| bad.set(request));
        refused(verb, refusal.into())
    }
}
