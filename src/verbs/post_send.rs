//! `ibv_post_send`. [`variants`](super::variants) compiles these for each CPU and common shape.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use qedr_hsi::MAX_INLINE_ROCE;
use rdma_core_sys::verbs::*;

use super::queues::Qp;
use super::work_request::{BadWr, OnlySge, SendWr, Sges};
use crate::hw::shuffle::Shuffle;
use crate::os::cpu::prefetch;
use crate::os::error::Refusal;
use crate::queue::batch::gather;
use crate::queue::inline::Inline;
use crate::queue::request::{Payload, Request};
use crate::queue::send::{Mark, Sender, Staging};

const VERB: &str = "ibv_post_send";

/// Where inline data from several SGEs is joined.
type Scratch = MaybeUninit<[u8; MAX_INLINE_ROCE]>;

/// The fields of a request that decide which of the others are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub opcode: ibv_wr_opcode,
    pub is_inline: bool,
}

impl Shape {
    #[inline(always)]
    pub fn of(wr: &SendWr) -> Self {
        Self { opcode: wr.opcode(), is_inline: wr.is_inline() }
    }
}

/// Posts a list of one, which has this shape, if that needs no call. Unless it is 0, `words` is the
/// size of the inline data. False if it did nothing.
#[inline(always)]
pub fn try_post_single(
    qp: &Qp,
    wr: &SendWr,
    (shape, words): (Shape, usize),
    sge: OnlySge,
    shuffle: impl Shuffle,
) -> bool {
    let Ok(pair) = qp.pair() else { return false };
    // Among many QPs these are cache misses, which the lock's atomic instruction would hold up.
    (1..=2).for_each(|line| prefetch(std::ptr::from_ref(qp).wrapping_byte_add(64 * line)));
    let mut scratch = Scratch::uninit();
    let Ok((request, mut payload)) = parse(wr, shape, Ok(sge.list()), &mut scratch) else {
        return false;
    };
    if let (Payload::Inline(data), 1..) = (&mut payload, words) {
        let Some(sized) = data.of_words(words) else { return false };
        *data = sized;
    }
    let Some(mut poster) = pair.send.try_lock() else { return false };
    poster.sender.post_single::<false>(&request, payload, shuffle) == Ok(true)
}

/// Posts a list of one, which has this shape and these SGEs.
#[inline(always)]
pub fn lock_and_post_single(
    qp: &Qp,
    (wr, shape, sges): (&SendWr, Shape, Result<Sges, Refusal>),
    bad: BadWr<SendWr>,
    shuffle: impl Shuffle,
) -> c_int {
    match lock_and_post(qp, (wr, shape, sges), shuffle) {
        Ok(()) => bad.accept(),
        Err(refusal) => bad.refuse_at(VERB, wr, refusal),
    }
}

#[inline(always)]
fn lock_and_post(
    qp: &Qp,
    (wr, shape, sges): (&SendWr, Shape, Result<Sges, Refusal>),
    shuffle: impl Shuffle,
) -> Result<(), Refusal> {
    let (mut poster, mut scratch) = (qp.pair()?.send.lock(), Scratch::uninit());
    let (request, payload) = parse(wr, shape, sges, &mut scratch)?;
    poster.sender.post_single::<true>(&request, payload, shuffle).map(drop)
}

/// `stage_some` stages at least the request that it is given, and moves on to the next.
#[inline(always)]
pub fn post_list<'a>(
    qp: &Qp,
    head: &'a SendWr,
    bad: BadWr<SendWr>,
    stage_some: impl Fn(&mut Staging, &'a SendWr) -> Staged<'a>,
) -> c_int {
    let mut poster = match qp.pair().map(|pair| pair.send.lock()) {
        Ok(poster) => poster,
        Err(refusal) => return bad.refuse_at(VERB, head, refusal),
    };
    let sender = &mut poster.sender;
    let start = sender.is_idle().then(|| sender.mark());
    let (mut staging, mut staged) = (sender.staging(), Ok(Some(head)));
    while let Ok(Some(wr)) = staged {
        staged = stage_some(&mut staging, wr);
    }
    drop(staging);
    match start {
        Some(start) => post_with_head(sender, start, head),
        None => sender.post_staged(),
    }
    drop(poster);
    match staged {
        Ok(_) => bad.accept(),
        Err((wr, refusal)) => bad.refuse_at(VERB, wr, refusal),
    }
}

/// The next request of the list, or the one that was refused.
pub type Staged<'a> = Result<Option<&'a SendWr>, (&'a SendWr, Refusal)>;

#[inline(always)]
pub fn stage_one<'a>(
    staging: &mut Staging,
    (wr, shape, sges): (&'a SendWr, Shape, Result<Sges, Refusal>),
    shuffle: impl Shuffle,
) -> Staged<'a> {
    let mut scratch = Scratch::uninit();
    let (request, payload) = parse(wr, shape, sges, &mut scratch).map_err(|why| (wr, why))?;
    staging.stage(&request, payload, shuffle).map_err(|why| (wr, why))?;
    Ok(wr.next())
}

/// Stages requests for as long as they have this shape and one SGE.
#[inline(always)]
pub fn stage_run<'a>(
    staging: &mut Staging,
    mut wr: &'a SendWr,
    shape: Shape,
    shuffle: impl Shuffle,
) -> Staged<'a> {
    while let Some(sge) = wr.only_sge().filter(|_| Shape::of(wr) == shape) {
        let Some(next) = stage_one(staging, (wr, shape, Ok(sge.list())), shuffle)? else {
            return Ok(None);
        };
        wr = next;
    }
    Ok(Some(wr))
}

#[inline(never)]
fn post_with_head(sender: &mut Sender, start: Mark, head: &SendWr) {
    match parse(head, Shape::of(head), head.sges(), &mut Scratch::uninit()) {
        Ok((request, payload)) => sender.post_with_head(start, &request, payload),
        Err(_) => sender.post_staged(),
    }
}

#[inline(always)]
fn parse<'a>(
    wr: &SendWr,
    shape: Shape,
    sges: Result<Sges<'a>, Refusal>,
    scratch: &'a mut Scratch,
) -> Result<(Request, Payload<'a>), Refusal> {
    let (request, sges) = (wr.request(shape.opcode)?, sges?);
    if !shape.is_inline || !request.operation.opcode().takes_inline_data() {
        return Ok((request, Payload::Sges(sges.all())));
    }
    // SAFETY: the shape is the request's own, so it is flagged inline, and the opcode takes that.
    let mut pieces = unsafe { sges.inline_pieces(MAX_INLINE_ROCE) };
    let data = match sges.all() {
        [_] => pieces.next().unwrap_or(Ok(&[]))?,
        _ => gather(scratch.write([0; MAX_INLINE_ROCE]), pieces)?,
    };
    Ok((request, Payload::Inline(Inline::new(data))))
}
