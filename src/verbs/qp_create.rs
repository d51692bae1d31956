//! Creating and opening QPs.
//!
//! We allocate a QP's rings, and the kernel pins them and lists their pages for the NIC. Its answer
//! has each queue's *icid*, by which doorbells name the queue (`qedr_create_user_qp`). So creation
//! has three steps: a [`Plan`] gets what the kernel must be told of, the command runs, and the plan
//! becomes queues.

use std::ffi::c_int;

use qedr_hsi::{ELEMENT_BYTES, MAX_SGES, MAX_SQ_WQE_ELEMENTS, RING_PAGE_BYTES};
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, QP_IS_EXTENDED, Response};
use rdma_core_sys::verbs::*;

use super::context::{Context, OpenContext};
use super::cq::ring_header;
use super::domain::{Pd, Xrcd};
use super::drafts::Batch;
use super::inline_data::InlineAll;
use super::object::{Blank, Object};
use super::outcome::{NULL_ARGUMENT, UNKNOWN_MASK, created, only_known};
use super::qp_state::QpState;
use super::queues::{Cq, Qp, Queues, Srq};
use crate::counts::tally::Tally;
use crate::growth::{Demand, Reservation};
use crate::hw::doorbell::Register;
use crate::hw::work_ring::WorkRing;
use crate::kernel::qp::KernelQp;
use crate::kernel::{command, library};
use crate::os::error::{Error, Result, require};
use crate::queue::pair::{Bindings, QueuePair, ReceiveSource};
use crate::queue::receive::ReceiveSetup;
use crate::queue::send::{SendCaps, SendSetup};
use crate::workarounds::xrc_target::XrcTarget;

const ATOMIC_OPS: u32 = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
const IMMEDIATE_OPS: u32 = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
const BASIC_OPS: u32 = IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_READ;
/// The longest ring that the firmware takes for an iWARP SQ.
const IWARP_SQ_BYTES: usize = 1536 * RING_PAGE_BYTES;

/// # Safety
/// The objects that `attributes` names are NULL or live.
pub unsafe extern "C" fn create_qp(
    pd: Object<Pd>,
    attributes: Option<&mut ibv_qp_init_attr>,
) -> *mut ibv_qp {
    created("ibv_create_qp", || {
        let plain = attributes.ok_or(NULL_ARGUMENT)?;
        let wanted = ibv_qp_init_attr_ex {
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: pd.public(),
            ..extend(plain)
        };
        // SAFETY: it names the caller's objects.
        unsafe { create(OpenContext::of(pd), wanted, None, &mut plain.cap) }
    })
}

/// # Safety
/// `theirs` is NULL, or reaches to the last field that its mask names, and names live objects.
pub unsafe extern "C" fn create_qp_ex(
    context: OpenContext,
    theirs: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const DOMAINS: u32 = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD;
    // SAFETY: the struct starts as the plain one does, and later fields are read only if named.
    created("ibv_create_qp_ex", || unsafe {
        require(!theirs.is_null(), NULL_ARGUMENT)?;
        let mask = (*theirs).comp_mask;
        let known = DOMAINS | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        only_known(mask, known, UNKNOWN_MASK)?;
        if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
            only_known((*theirs).create_flags, 0, "unsupported create flags")?;
        }
        let mut wanted =
            ibv_qp_init_attr_ex { comp_mask: mask & DOMAINS, ..extend(&*theirs.cast()) };
        if mask & IBV_QP_INIT_ATTR_PD != 0 {
            wanted.pd = (*theirs).pd;
        }
        if mask & IBV_QP_INIT_ATTR_XRCD != 0 {
            wanted.xrcd = (*theirs).xrcd;
        }
        let send_ops =
            (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then(|| (*theirs).send_ops_flags);
        create(context, wanted, send_ops, &mut (*theirs).cap)
    })
}

fn extend(plain: &ibv_qp_init_attr) -> ibv_qp_init_attr_ex {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *plain;
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        ..Default::default()
    }
}

/// `send_ops` asks for the `ibv_wr_*` interface.
///
/// # Safety
/// The objects that `wanted` names are NULL or live.
unsafe fn create(
    context: OpenContext,
    mut wanted: ibv_qp_init_attr_ex,
    send_ops: Option<u64>,
    granted: &mut ibv_qp_cap,
) -> Result<*mut ibv_qp> {
    match wanted.qp_type {
        IBV_QPT_RC => {}
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => context.require_xrc()?,
        _ => return Err(Error::unsupported("only RC and XRC QPs exist")),
    }
    let (mut blank, raw) = (Blank::<Qp>::new()?, context.raw());
    if wanted.qp_type == IBV_QPT_XRC_RECV {
        let mut command = Command::<ib_uverbs_create_qp>::default();
        let mut response = ib_uverbs_create_qp_resp::default();
        // SAFETY: the caller vouches for the objects, and the header is blank.
        let state = unsafe {
            Object::<Xrcd>::named(wanted.xrcd, raw)?;
            QpState::create(
                false,
                IBV_QPT_XRC_RECV,
                blank.public(),
                || command!(ibv_cmd_create_qp_ex(raw, blank.raw_header(), &mut wanted; command, response)),
            )?
        };
        return Ok(blank.finish(Qp::new(Queues::None, state)));
    }
    let offered = BASIC_OPS | ATOMIC_OPS | if context.iwarp { 0 } else { IMMEDIATE_OPS };
    only_known(send_ops.unwrap_or(0), offered, "an opcode that this device lacks")?;

    // SAFETY: the caller vouches for the objects.
    let plan = unsafe { Plan::new(context, &wanted) }?;
    if plan.receive_ring.is_none() {
        // The verb ignores them, but the kernel would check them.
        (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (0, 0);
    }
    let mut command =
        Command::<ib_uverbs_create_qp, _> { driver: plan.request(), ..Default::default() };
    let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
    let mask = blank.raw_header().wrapping_byte_add(library()?.qp_mask_offset).cast::<u32>();
    // A CQ may have several rings, and the kernel must be told of the one that the QP has reserved.
    let (in_send_cq, in_receive_cq) = &plan.reservations;
    let mut rings = [in_send_cq, in_receive_cq.as_ref().unwrap_or(in_send_cq)]
        .map(|reservation| ring_header(context, reservation));
    let [send_cq, recv_cq] = rings.each_mut().map(std::ptr::from_mut);
    let mut told = ibv_qp_init_attr_ex { send_cq, recv_cq, ..wanted };
    let (header, public) = (blank.raw_header(), blank.public());
    // SAFETY: the plan has checked the objects. The header is blank, and has the mask inside it.
    let mut state = unsafe {
        let state = QpState::create(context.iwarp, wanted.qp_type, public, || {
            command!(ibv_cmd_create_qp_ex(raw, header, &mut told; command, response))?;
            ((*public).send_cq, (*public).recv_cq) = (wanted.send_cq, wanted.recv_cq);
            Ok(())
        })?;
        *mask |= if send_ops.is_some() { QP_IS_EXTENDED } else { 0 };
        state
    };

    let caps = SendCaps {
        max_inline: context.max_inline,
        sq_sig_all: wanted.sq_sig_all != 0,
        xrc: wanted.qp_type == IBV_QPT_XRC_SEND,
        atomics: response.driver.atomic_supported != 0,
        immediates: !context.iwarp,
        edpm_always_acks: context.edpm_always_acks,
    };
    let has_its_ops = caps.atomics || send_ops.unwrap_or(0) & u64::from(ATOMIC_OPS) == 0;
    let qp_num = blank.header().public.qp_base.qp_num;
    let qp = require(has_its_ops, Error::unsupported("the PCIe path has no atomics"))
        .and_then(|()| plan.into_qp(&context, &response.driver, qp_num, caps, send_ops.is_some()));
    match qp {
        Ok(qp) => {
            *granted = qp.capacity;
            super::batch::install(&mut blank.header().public);
            Ok(blank.finish(Qp { state: state.locked(), ..qp }))
        }
        // SAFETY: the kernel has just filled the header.
        Err(error) => unsafe {
            let qp = KernelQp::from_raw(public);
            state.prepare_to_destroy(qp);
            qp.discard().and(Err(error))
        },
    }
}

/// What a QP gets. The rings are sized for the largest WQEs, so any QP can have those.
fn capacity(context: &Context, wanted: &ibv_qp_cap, has_rq: bool) -> Result<ibv_qp_cap> {
    let at_most = |value: u32, limit: u32, reason| require(value <= limit, Error::invalid(reason));
    let (sges, max_inline_data) = (MAX_SGES as u32, context.max_inline.into());
    at_most(wanted.max_send_wr, context.max_send_wr, "max_send_wr is over max_qp_wr")?;
    at_most(wanted.max_send_sge, sges, "max_send_sge is over 4")?;
    at_most(
        wanted.max_inline_data,
        max_inline_data,
        "max_inline_data is over 256, or 128 on iWARP",
    )?;
    let max_send_wr = wanted.max_send_wr.max(1);
    let send =
        ibv_qp_cap { max_send_wr, max_send_sge: sges, max_inline_data, ..Default::default() };
    if !has_rq {
        return Ok(send);
    }
    at_most(wanted.max_recv_wr, context.max_recv_wr, "max_recv_wr is over max_qp_wr")?;
    at_most(wanted.max_recv_sge, sges, "max_recv_sge is over 4")?;
    Ok(ibv_qp_cap { max_recv_wr: wanted.max_recv_wr.max(1), max_recv_sge: sges, ..send })
}

/// As long as the stock provider's, unless the firmware would refuse that. An iWARP WQE is shorter
/// than a RoCE one, so even the deepest queue then fits.
fn send_ring(context: &Context, depth: u16) -> Result<WorkRing> {
    let fits = usize::from(depth) * MAX_SQ_WQE_ELEMENTS * ELEMENT_BYTES <= IWARP_SQ_BYTES;
    let largest_wqe = 2 + usize::from(context.max_inline) / ELEMENT_BYTES;
    WorkRing::new(depth, if fits { MAX_SQ_WQE_ELEMENTS } else { largest_wqe })
}

/// What has to exist before the kernel creates the QP.
struct Plan<'a> {
    pd: Object<'a, Pd>,
    srq: Option<Object<'a, Srq>>,
    capacity: ibv_qp_cap,
    bindings: Bindings,
    /// In the send CQ, and in the receive CQ.
    reservations: (Reservation, Option<Reservation>),
    send_ring: WorkRing,
    receive_ring: Option<WorkRing>,
}

impl Plan<'_> {
    /// # Safety
    /// The objects that `wanted` names are NULL, or outlive the plan.
    unsafe fn new(context: OpenContext, wanted: &ibv_qp_init_attr_ex) -> Result<Self> {
        let (receives, raw) = (wanted.qp_type == IBV_QPT_RC, context.raw());
        let has_srq = receives && !wanted.srq.is_null();
        // SAFETY: each is one of `wanted`'s.
        let (pd, srq, send_cq, receive_cq) = unsafe {
            let cq = |cq| Object::<Cq>::named(cq, raw);
            let srq = has_srq.then(|| Object::<Srq>::named(wanted.srq, raw));
            let receive_cq = receives.then(|| cq(wanted.recv_cq)).transpose()?;
            (Object::named(wanted.pd, raw)?, srq.transpose()?, cq(wanted.send_cq)?, receive_cq)
        };
        let has_rq = receives && !has_srq;
        let capacity = capacity(&context, &wanted.cap, has_rq)?;
        let receive_ring = has_rq.then(|| WorkRing::new(capacity.max_recv_wr as u16, MAX_SGES));
        let receives =
            srq.map_or(Demand::Own(capacity.max_recv_wr), |srq| Demand::of_srq(&srq.queue));
        let in_send_cq = send_cq.rings.reserve(Demand::Own(capacity.max_send_wr))?;
        let in_receive_cq = receive_cq.map(|cq| cq.rings.reserve(receives)).transpose()?;
        Ok(Self {
            pd,
            srq,
            capacity,
            bindings: Bindings::new(&in_send_cq.queue, in_receive_cq.as_ref().map(|it| &it.queue))?,
            reservations: (in_send_cq, in_receive_cq),
            send_ring: send_ring(&context, capacity.max_send_wr as u16)?,
            receive_ring: receive_ring.transpose()?,
        })
    }

    fn request(&self) -> qedr_create_qp_ureq {
        let extent = |ring: &WorkRing| (ring.pages().address(), ring.pages().bytes() as u64);
        let (sq_addr, sq_len) = extent(&self.send_ring);
        let (rq_addr, rq_len) = self.receive_ring.as_ref().map_or((0, 0), extent);
        let handle = self.bindings.handle();
        let (qp_handle_hi, qp_handle_lo) = ((handle >> 32) as u32, handle as u32);
        qedr_create_qp_ureq { qp_handle_hi, qp_handle_lo, sq_addr, sq_len, rq_addr, rq_len }
    }

    fn into_qp(
        self,
        context: &Context,
        response: &qedr_create_qp_uresp,
        qp_num: u32,
        caps: SendCaps,
        is_extended: bool,
    ) -> Result<Qp> {
        let (domain, capacity, has_shortcuts) = (&self.pd.0, self.capacity, context.has_shortcuts);
        let send = SendSetup {
            ring: self.send_ring,
            depth: capacity.max_send_wr as u16,
            icid: response.sq_icid,
            doorbell: context.doorbell(response.sq_db_offset, response.sq_db_rec_addr)?,
            windows: domain.windows(&context.page),
            caps,
            dpm: context.dpm,
            is_extended,
            tally: Tally::for_qp(context.counts()),
        };
        let second = || context.iwarp.then(|| Register::new(&context.page, response.rq_db2_offset));
        let source = match (self.receive_ring, self.srq) {
            (Some(ring), _) => ReceiveSource::Own(ReceiveSetup {
                ring,
                depth: capacity.max_recv_wr as u16,
                icid: response.rq_icid,
                doorbell: context.doorbell(response.rq_db_offset, response.rq_db_rec_addr)?,
                second_doorbell: second().transpose()?,
                has_shortcuts,
            }),
            (None, Some(srq)) => ReceiveSource::Srq(&srq.body().queue),
            (None, None) => ReceiveSource::None,
        };
        let batch = is_extended
            .then(|| Batch::new(capacity.max_send_wr as u16, context.inlines_all))
            .transpose()?;
        let pair = QueuePair::new(self.bindings, qp_num, send, source, domain.lock_mode())?;
        if context.iwarp {
            // We cannot follow an iWARP QP's state, so its queues are always open.
            if let Err(error) = pair.restart().and_then(|()| pair.open_sends()) {
                pair.destroy();
                return Err(error);
            }
        }
        Ok(Qp {
            // SAFETY: the user has set the variable, and the flag is this context's.
            inline_all: context.inlines_all.then(|| unsafe {
                InlineAll::new(context.has_translated_region.clone(), context.max_inline)
            }),
            batch,
            capacity,
            sq_sig_all: caps.sq_sig_all,
            reservations: [Some(self.reservations.0), self.reservations.1],
            domain: self.pd.keep_if_parent(),
            // The caller puts in the real state.
            ..Qp::new(Queues::Pair(pair), QpState::Iwarp)
        })
    }
}

/// # Safety
/// The XRC domain that `attributes` names is NULL or live.
pub unsafe extern "C" fn open_qp(
    context: OpenContext,
    attributes: Option<&mut ibv_qp_open_attr>,
) -> *mut ibv_qp {
    created("ibv_open_qp", || {
        context.require_xrc()?;
        let (wanted, blank) = (attributes.ok_or(NULL_ARGUMENT)?, Blank::<Qp>::new()?);
        let (raw, size) = (context.raw(), size_of::<provider::Qp>() as c_int);
        let mut command = Command::<ib_uverbs_open_qp>::default();
        let mut response = ib_uverbs_create_qp_resp::default();
        // SAFETY: the caller vouches for the domain, and the header is blank and has that size.
        unsafe {
            Object::<Xrcd>::named(wanted.xrcd, raw)?;
            command!(ibv_cmd_open_qp(raw, blank.raw_header(), size, wanted; command, response))?;
        }
        Ok(blank.finish(Qp::new(Queues::None, QpState::XrcTarget(XrcTarget::opened()))))
    })
}
