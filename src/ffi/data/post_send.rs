//! `ibv_post_send`.

use std::ffi::c_int;
use std::hint::assert_unchecked;
use std::mem::MaybeUninit;
use std::ptr;

use qedr_hsi::{Be32, ELEMENT_BYTES, MAX_INLINE_ROCE};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::{Qp, QpOptions, accept, array, refuse_at, sges};
use crate::dma::shuffle::{Portable, Shuffle, Vector};
use crate::error::Refusal;
use crate::ffi::object::Body;
use crate::queue::batch::gather;
use crate::queue::request::{Operation, Payload, Remote, Request, refuse};
use crate::queue::send::{Posting, SendQueue};
use crate::sync::Sharing;

type Wr = *mut ibv_send_wr;
pub(super) type Entry = unsafe extern "C" fn(*mut ibv_qp, Wr, *mut Wr) -> c_int;
/// Where inline data from several SGEs is joined.
type Scratch = MaybeUninit<[u8; MAX_INLINE_ROCE]>;

const VERB: &str = "ibv_post_send";
/// Bounds on inline data. What fits one element needs no loop.
const SHORT: usize = ELEMENT_BYTES;
const LONG: usize = MAX_INLINE_ROCE;

pub unsafe extern "C" fn post_send(qp: *mut ibv_qp, wr: Wr, bad: *mut Wr) -> c_int {
    // SAFETY: the verb's contract, and `entry` chose a variant that this CPU can run.
    unsafe { (Qp::of(qp).post_send)(qp, wr, bad) }
}

pub(super) fn entry(options: &QpOptions) -> Entry {
    match (options.sharing, options.vector) {
        (Sharing::Threads, Some(_)) => vector::entry::<true>,
        (Sharing::OneThread, Some(_)) => vector::entry::<false>,
        (Sharing::Threads, None) => portable::entry::<true>,
        (Sharing::OneThread, None) => portable::entry::<false>,
    }
}

/// Compiles the entry point for one set of CPU features.
///
/// The commonest lone requests each get a function in which the opcode and the number of SGEs are
/// constants. It is the same encoder, with the branches folded away and no registers to save.
macro_rules! variant {
    ($module:ident, $shuffle:expr $(, $features:meta)?) => {
        mod $module {
            use super::*;

            pub unsafe extern "C" fn entry<const LOCKED: bool>(qp: *mut ibv_qp, wr: Wr, bad: *mut Wr) -> c_int {
                // SAFETY: the verb's contract.
                unsafe {
                    let Some(first) = wr.as_ref() else { return accept(bad) };
                    let (true, 1, Some(sge)) = (first.next.is_null(), first.num_sge, first.sg_list.as_ref()) else {
                        return list::<LOCKED>(qp, wr, bad);
                    };
                    let inline = first.send_flags & IBV_SEND_INLINE != 0;
                    match (first.opcode, inline, sge.length as usize) {
                        (IBV_WR_RDMA_WRITE, false, _) => lone::<LOCKED, IBV_WR_RDMA_WRITE, 0>(qp, wr, bad),
                        (IBV_WR_RDMA_WRITE, true, 1..=SHORT) => lone::<LOCKED, IBV_WR_RDMA_WRITE, SHORT>(qp, wr, bad),
                        (IBV_WR_RDMA_WRITE, true, _) => lone::<LOCKED, IBV_WR_RDMA_WRITE, LONG>(qp, wr, bad),
                        (IBV_WR_SEND, false, _) => lone::<LOCKED, IBV_WR_SEND, 0>(qp, wr, bad),
                        (IBV_WR_SEND, true, 1..=SHORT) => lone::<LOCKED, IBV_WR_SEND, SHORT>(qp, wr, bad),
                        (IBV_WR_SEND, true, _) => lone::<LOCKED, IBV_WR_SEND, LONG>(qp, wr, bad),
                        _ => list::<LOCKED>(qp, wr, bad),
                    }
                }
            }

            $(#[$features])?
            #[inline(never)]
            unsafe extern "C" fn lone<const LOCKED: bool, const OPCODE: u32, const INLINE: usize>(
                qp: *mut ibv_qp,
                wr: Wr,
                bad: *mut Wr,
            ) -> c_int {
                let shape = Shape { opcode: OPCODE, sges: 1, inline: INLINE };
                // SAFETY: the verb's contract, and `entry` saw that the request has this shape.
                unsafe {
                    let sge = (*wr).sg_list;
                    assert_unchecked(!sge.is_null());
                    assert_unchecked(INLINE != SHORT || matches!((*sge).length as usize, 1..=SHORT));
                    post_lone(qp, wr, bad, shape, Sharing::new(LOCKED), $shuffle)
                }
            }

            $(#[$features])?
            #[inline(never)]
            unsafe extern "C" fn any_lone<const LOCKED: bool>(qp: *mut ibv_qp, wr: Wr, bad: *mut Wr) -> c_int {
                // SAFETY: the verb's contract.
                unsafe { post_lone(qp, wr, bad, Shape::of(&*wr), Sharing::new(LOCKED), $shuffle) }
            }

            $(#[$features])?
            #[inline(never)]
            unsafe extern "C" fn list<const LOCKED: bool>(qp: *mut ibv_qp, wr: Wr, bad: *mut Wr) -> c_int {
                // SAFETY: the verb's contract.
                unsafe {
                    if (*wr).next.is_null() {
                        return any_lone::<LOCKED>(qp, wr, bad);
                    }
                    post_list(qp, wr, bad, Sharing::new(LOCKED), $shuffle)
                }
            }
        }
    };
}

variant!(portable, Portable);
variant!(
    vector,
    Vector::detected(),
    cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))
);

/// The fields of a request that decide which of the others are read.
#[derive(Clone, Copy)]
struct Shape {
    opcode: ibv_wr_opcode,
    sges: c_int,
    /// The most bytes in each inline SGE, or 0 if the request is not inline.
    inline: usize,
}

impl Shape {
    #[inline(always)]
    fn of(wr: &ibv_send_wr) -> Self {
        let inline = if wr.send_flags & IBV_SEND_INLINE != 0 { LONG } else { 0 };
        Self { opcode: wr.opcode, sges: wr.num_sge, inline }
    }

    #[inline(always)]
    fn fits(self, wr: &ibv_send_wr) -> bool {
        wr.opcode == self.opcode
            && wr.num_sge == self.sges
            && (wr.send_flags & IBV_SEND_INLINE != 0) == (self.inline != 0)
    }
}

#[inline(always)]
unsafe fn send_queue<'a>(qp: *mut ibv_qp) -> Result<&'a SendQueue, Refusal> {
    // SAFETY: the verb's contract.
    unsafe { Qp::of(qp) }
        .pair
        .as_ref()
        .map_or_else(|| refuse(Refusal::NoQueue), |pair| Ok(&pair.send))
}

#[inline(always)]
unsafe fn post_lone(
    qp: *mut ibv_qp,
    wr: Wr,
    bad: *mut Wr,
    shape: Shape,
    sharing: Sharing,
    shuffle: impl Shuffle,
) -> c_int {
    let mut scratch = Scratch::uninit();
    // SAFETY: the verb's contract.
    unsafe {
        let refusal = match (send_queue(qp), parse(&*wr, shape, &mut scratch)) {
            (Ok(queue), Ok((request, payload))) => {
                let Err(refusal) = queue.post_alone(&request, payload, shuffle, sharing) else {
                    return accept(bad);
                };
                refusal
            }
            (Err(refusal), _) | (_, Err(refusal)) => refusal,
        };
        refuse_at(VERB, wr, bad, refusal)
    }
}

#[inline(always)]
unsafe fn post_list(
    qp: *mut ibv_qp,
    head: Wr,
    bad: *mut Wr,
    sharing: Sharing,
    shuffle: impl Shuffle,
) -> c_int {
    let mut scratch = Scratch::uninit();
    // SAFETY: the verb's contract.
    unsafe {
        let (held, mut posting) = match send_queue(qp) {
            Ok(queue) => queue.begin(sharing),
            Err(refusal) => return refuse_at(VERB, head, bad, refusal),
        };
        let mut wr = head;
        let outcome = loop {
            let Some(request) = wr.as_ref() else { break Ok(()) };
            // As for lone requests, constants fold the encoder down for the commonest shapes.
            macro_rules! stage_run {
                ($opcode:expr, $inline:expr) => {{
                    let shape = Shape { opcode: $opcode, sges: 1, inline: $inline };
                    stage_run(&mut posting, &mut wr, shape, &mut scratch, shuffle)
                }};
            }
            let staged = match Shape::of(request) {
                Shape { opcode: IBV_WR_RDMA_WRITE, sges: 1, inline: 0 } => {
                    stage_run!(IBV_WR_RDMA_WRITE, 0)
                }
                Shape { opcode: IBV_WR_RDMA_WRITE, sges: 1, .. } => {
                    stage_run!(IBV_WR_RDMA_WRITE, LONG)
                }
                Shape { opcode: IBV_WR_SEND, sges: 1, inline: 0 } => stage_run!(IBV_WR_SEND, 0),
                Shape { opcode: IBV_WR_SEND, sges: 1, .. } => stage_run!(IBV_WR_SEND, LONG),
                shape => stage_run(&mut posting, &mut wr, shape, &mut scratch, shuffle),
            };
            if staged.is_err() {
                break staged;
            }
        };
        if posting.wants_head() {
            post_with_head(posting, &*head);
        } else {
            posting.post();
        }
        drop(held);
        match outcome {
            Ok(()) => accept(bad),
            Err(refusal) => refuse_at(VERB, wr, bad, refusal),
        }
    }
}

/// Stages `*next`, which has this shape, and those after it that have it too. Leaves `next` at the
/// first request that is not staged.
#[inline(always)]
unsafe fn stage_run(
    posting: &mut Posting,
    next: &mut Wr,
    shape: Shape,
    scratch: &mut Scratch,
    shuffle: impl Shuffle,
) -> Result<(), Refusal> {
    // SAFETY: the verb's contract.
    unsafe {
        loop {
            let (request, payload) = parse(&**next, shape, scratch)?;
            posting.stage(&request, payload, shuffle)?;
            *next = (**next).next;
            if next.as_ref().is_none_or(|wr| !shape.fits(wr)) {
                return Ok(());
            }
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn post_with_head(posting: Posting, head: &ibv_send_wr) {
    let mut scratch = Scratch::uninit();
    // SAFETY: the verb's contract.
    match unsafe { parse(head, Shape::of(head), &mut scratch) } {
        Ok((request, payload)) => posting.post_with_head(&request, payload),
        Err(_) => posting.post(),
    }
}

#[inline(always)]
unsafe fn parse<'a>(
    wr: &'a ibv_send_wr,
    shape: Shape,
    scratch: &'a mut Scratch,
) -> Result<(Request, Payload<'a>), Refusal> {
    // SAFETY: the verb's contract. Each member of a union is plain integers.
    unsafe {
        let operation = operation(wr, shape.opcode)?;
        let remote_srq = wr.qp_type.xrc.remote_srqn;
        let request = Request { wr_id: wr.wr_id, operation, flags: wr.send_flags, remote_srq };
        let sges = sges(wr.sg_list, shape.sges as usize)?;
        if shape.inline == 0 || !operation.takes_inline_data() {
            return Ok((request, Payload::Sges(sges)));
        }
        let bytes = |sge: &ibv_sge| {
            let start = ptr::with_exposed_provenance(sge.addr as usize);
            array(start, sge.length as usize, shape.inline, Refusal::InlineTooLong)
        };
        let data = match sges {
            [only] => bytes(only)?,
            _ => gather(scratch.write([0; MAX_INLINE_ROCE]), sges.iter().map(bytes))?,
        };
        Ok((request, Payload::Inline(data)))
    }
}

#[inline(always)]
unsafe fn operation(wr: &ibv_send_wr, opcode: ibv_wr_opcode) -> Result<Operation, Refusal> {
    // SAFETY: each member of a union is plain integers, and only the opcode's own are used.
    let (rdma, atomic, tag) =
        unsafe { (&wr.wr.rdma, &wr.wr.atomic, &wr.__bindgen_anon_1.imm_data) };
    let remote = || Remote { address: rdma.remote_addr, key: rdma.rkey };
    let word = || Remote { address: atomic.remote_addr, key: atomic.rkey };
    let immediate = || -> Be32 { transmute!(*tag) };
    Ok(match opcode {
        IBV_WR_SEND => Operation::send(),
        IBV_WR_SEND_WITH_IMM => Operation::send_with_imm(immediate()),
        IBV_WR_SEND_WITH_INV => Operation::send_with_inv(*tag),
        IBV_WR_RDMA_WRITE => Operation::write(remote()),
        IBV_WR_RDMA_WRITE_WITH_IMM => Operation::write_with_imm(remote(), immediate()),
        IBV_WR_RDMA_READ => Operation::read(remote()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Operation::compare_swap(word(), atomic.compare_add, atomic.swap)
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::fetch_add(word(), atomic.compare_add),
        _ => return refuse(Refusal::UnknownOpcode),
    })
}
