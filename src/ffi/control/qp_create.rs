//! Creating and opening QPs.

use std::ffi::c_int;
use std::sync::Arc;

use qedr_hsi::MAX_SGES;
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, QP_IS_EXTENDED, Response};
use rdma_core_sys::verbs::*;

use super::context::Context;
use super::domain::{Domain, Pd};
use super::{NULL_ARGUMENT, UNKNOWN_MASK, cq, only_known};
use crate::dma::Ring;
use crate::error::{Error, Result};
use crate::ffi::created;
use crate::ffi::data::{Qp, QpOptions, Srq};
use crate::ffi::loader::library;
use crate::ffi::object::{Blank, Body};
use crate::mmio::{Register, Windows};
use crate::queue::pair::{Binding, QueuePair};
use crate::queue::receive::{ReceiveQueue, ReceiveSetup};
use crate::queue::request::Rules;
use crate::queue::send::{SendQueue, SendSetup};
use crate::sync::Sharing;

const ATOMIC_OPS: u32 = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
const IMMEDIATE_OPS: u32 = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
const BASIC_OPS: u32 = IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_READ;

pub unsafe extern "C" fn create_qp(
    pd: *mut ibv_pd,
    attributes: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    created("ibv_create_qp", || unsafe {
        let attributes = attributes.as_mut().ok_or(NULL_ARGUMENT)?;
        let wanted =
            ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..extend(attributes) };
        create((*pd).context, wanted, None, &mut attributes.cap)
    })
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    theirs: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const DOMAINS: u32 = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD;
    // SAFETY: the verb's contract. The struct starts as the plain one does, and an older program's
    // ends at the last field that its mask names.
    created("ibv_create_qp_ex", || unsafe {
        NULL_ARGUMENT.unless(!theirs.is_null())?;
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
unsafe fn create(
    context: *mut ibv_context,
    wanted: ibv_qp_init_attr_ex,
    send_ops: Option<u64>,
    granted: &mut ibv_qp_cap,
) -> Result<*mut ibv_qp> {
    // SAFETY: the verb's contract. The mask's offset was measured to be inside the header.
    unsafe {
        let ours = Context::of(context);
        match wanted.qp_type {
            IBV_QPT_RC => {}
            IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => ours.require_xrc()?,
            _ => return Err(Error::unsupported("only RC and XRC QPs exist")),
        }
        if wanted.qp_type == IBV_QPT_XRC_RECV {
            return create_xrc_target(context, wanted);
        }
        let offered = BASIC_OPS | ATOMIC_OPS | if ours.iwarp { 0 } else { IMMEDIATE_OPS };
        only_known(send_ops.unwrap_or(0), offered, "an opcode that this device lacks")?;
        let mask_offset = library()?.layout.qp_mask_offset;
        let qp = create_with_queues(context, wanted, send_ops.unwrap_or(0))?;
        if send_ops.is_some() {
            *qp.byte_add(mask_offset).cast::<u32>() |= QP_IS_EXTENDED;
        }
        *granted = Qp::of(qp).options.capacity;
        Ok(qp)
    }
}

/// What a QP gets. The rings are sized for the largest WQEs, so any QP can have those.
fn capacity(context: &Context, wanted: &ibv_qp_cap, has_rq: bool) -> Result<ibv_qp_cap> {
    let at_most = |value: u32, limit: u32, reason| Error::invalid(reason).unless(value <= limit);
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

/// What has to exist before the kernel creates the QP.
struct Plan {
    domain: Arc<Domain>,
    capacity: ibv_qp_cap,
    binding: Binding,
    send_ring: Ring,
    receive_ring: Option<Ring>,
}

impl Plan {
    unsafe fn new(context: *mut ibv_context, wanted: &ibv_qp_init_attr_ex) -> Result<Self> {
        let receives = wanted.qp_type == IBV_QPT_RC;
        // SAFETY: the verb's contract. An object of this context is one of ours.
        unsafe {
            let srq = wanted.srq.as_ref().filter(|_| receives);
            let same_context = srq.is_none_or(|srq| srq.context == context)
                && wanted.pd.as_ref().is_none_or(|pd| pd.context == context);
            Error::invalid("the PD or the SRQ belongs to another context").unless(same_context)?;
            let srq = srq.map(|_| &Srq::of(wanted.srq).queue);
            let has_rq = receives && srq.is_none();
            let capacity = capacity(Context::of(context), &wanted.cap, has_rq)?;
            let send_cq = cq::queue_of(context, wanted.send_cq)?;
            let receive_cq = receives.then(|| cq::queue_of(context, wanted.recv_cq)).transpose()?;
            Ok(Self {
                domain: Pd::domain(wanted.pd)?,
                capacity,
                binding: Binding::new(&send_cq, receive_cq.as_ref(), srq)?,
                send_ring: SendQueue::ring(capacity.max_send_wr as u16)?,
                receive_ring: has_rq
                    .then(|| ReceiveQueue::ring(capacity.max_recv_wr as u16))
                    .transpose()?,
            })
        }
    }

    fn request(&self) -> qedr_create_qp_ureq {
        let extent = |ring: &Ring| (ring.pages().address(), ring.pages().bytes() as u64);
        let (sq_addr, sq_len) = extent(&self.send_ring);
        let (rq_addr, rq_len) = self.receive_ring.as_ref().map_or((0, 0), extent);
        let handle = self.binding.handle();
        let (qp_handle_hi, qp_handle_lo) = ((handle >> 32) as u32, handle as u32);
        qedr_create_qp_ureq { qp_handle_hi, qp_handle_lo, sq_addr, sq_len, rq_addr, rq_len }
    }

    fn into_pair(
        self,
        context: &Context,
        kernel: &qedr_create_qp_uresp,
        qp_num: u32,
        rules: Rules,
    ) -> Result<QueuePair> {
        let send = SendQueue::new(SendSetup {
            ring: self.send_ring,
            depth: self.capacity.max_send_wr as u16,
            qp_num,
            icid: kernel.sq_icid,
            doorbell: context.doorbell(kernel.sq_db_offset, kernel.sq_db_rec_addr)?,
            windows: Windows::new(&context.page, self.domain.window()),
            rules,
            dpm: context.dpm,
            stock_doorbells: context.stock_doorbells,
        })?;
        let receive = self.receive_ring.map(|ring| {
            let second = context.iwarp.then(|| Register::new(&context.page, kernel.rq_db2_offset));
            ReceiveQueue::new(ReceiveSetup {
                ring,
                depth: self.capacity.max_recv_wr as u16,
                qp_num,
                icid: kernel.rq_icid,
                doorbell: context.doorbell(kernel.rq_db_offset, kernel.rq_db_rec_addr)?,
                second_doorbell: second.transpose()?,
            })
        });
        let pair = QueuePair::new(self.binding, send, receive.transpose()?)?;
        if context.iwarp {
            // We cannot follow an iWARP QP's state, so its queues are always open.
            pair.enter(IBV_QPS_RTS);
        }
        Ok(pair)
    }
}

unsafe fn create_with_queues(
    context: *mut ibv_context,
    mut wanted: ibv_qp_init_attr_ex,
    send_ops: u64,
) -> Result<*mut ibv_qp> {
    // SAFETY: the verb's contract.
    unsafe {
        let ours = Context::of(context);
        let plan = Plan::new(context, &wanted)?;
        if plan.receive_ring.is_none() {
            // The verb ignores them, but the kernel would check them.
            (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (0, 0);
        }
        let blank = Blank::<Qp>::new()?;
        let mut command =
            Command::<ib_uverbs_create_qp, _> { driver: plan.request(), ..Default::default() };
        let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
        command!(ibv_cmd_create_qp_ex(context, blank.header(), &mut wanted; command, response))?;

        let rules = Rules {
            max_inline: ours.max_inline,
            signal_all: wanted.sq_sig_all != 0,
            xrc: wanted.qp_type == IBV_QPT_XRC_SEND,
            atomics: response.driver.atomic_supported != 0,
            immediates: !ours.iwarp,
        };
        let options = QpOptions {
            sharing: plan.domain.sharing(),
            capacity: plan.capacity,
            domain: Some(plan.domain.clone()),
            ..options(ours)
        };
        let pair = Error::unsupported("the PCIe path has no atomics")
            .unless(rules.atomics || send_ops & u64::from(ATOMIC_OPS) == 0)
            .and_then(|()| plan.into_pair(ours, &response.driver, (*blank.public()).qp_num, rules));
        match pair {
            Ok(pair) => Ok(Qp::finish(blank, Some(pair), options)),
            Err(error) => command!(ibv_cmd_destroy_qp(blank.public())).and(Err(error)),
        }
    }
}

/// For a QP with no queues.
fn options(context: &Context) -> QpOptions {
    QpOptions {
        sharing: Sharing::Threads,
        vector: context.vector,
        stock_doorbells: context.stock_doorbells,
        capacity: ibv_qp_cap::default(),
        domain: None,
    }
}

unsafe fn create_xrc_target(
    context: *mut ibv_context,
    mut wanted: ibv_qp_init_attr_ex,
) -> Result<*mut ibv_qp> {
    NULL_ARGUMENT.unless(!wanted.xrcd.is_null())?;
    let blank = Blank::<Qp>::new()?;
    let mut command = Command::<ib_uverbs_create_qp>::default();
    let mut response = ib_uverbs_create_qp_resp::default();
    // SAFETY: the verb's contract.
    unsafe {
        command!(ibv_cmd_create_qp_ex(context, blank.header(), &mut wanted; command, response))?;
        Ok(Qp::finish(blank, None, options(Context::of(context))))
    }
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attributes: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    created("ibv_open_qp", || unsafe {
        let ours = Context::of(context);
        ours.require_xrc()?;
        NULL_ARGUMENT.unless(attributes.as_ref().is_some_and(|wanted| !wanted.xrcd.is_null()))?;
        let (blank, size) = (Blank::<Qp>::new()?, size_of::<provider::Qp>() as c_int);
        let mut command = Command::<ib_uverbs_open_qp>::default();
        let mut response = ib_uverbs_create_qp_resp::default();
        command!(ibv_cmd_open_qp(context, blank.header(), size, attributes; command, response))?;
        Ok(Qp::finish(blank, None, options(ours)))
    })
}
