//! Queue pairs.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::handle::{Handle, check, offered};
use crate::library::verbs;
use crate::sys::*;
use crate::{Context, Cq, Pd, PostError, RecvList, RecvWr, SendList, SendWr, Srq, Xrcd};

/// The `send_ops` that cover every [`crate::Op`].
pub const ALL_SEND_OPS: u64 = (IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD) as u64;

#[derive(Clone)]
pub struct QpConfig {
    /// `IBV_QPT_*`.
    pub kind: ibv_qp_type,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: Option<Srq>,
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_sges: u32,
    pub recv_sges: u32,
    pub inline: u32,
    pub signal_all: bool,
    /// `IBV_QP_EX_WITH_*`. With any, the QP has the `ibv_wr_*` interface.
    pub send_ops: u64,
}

impl QpConfig {
    /// An RC QP that any FastLinQ accepts, with both queues on `cq`.
    pub fn rc(cq: &Cq) -> Self {
        Self {
            kind: IBV_QPT_RC,
            send_cq: cq.clone(),
            recv_cq: cq.clone(),
            srq: None,
            send_depth: 64,
            recv_depth: 64,
            send_sges: 4,
            recv_sges: 4,
            inline: 128,
            signal_all: false,
            send_ops: 0,
        }
    }
}

#[derive(Clone)]
pub struct Qp {
    handle: Arc<Handle<ibv_qp>>,
    context: Context,
    granted: ibv_qp_cap,
}

impl Qp {
    /// `ibv_create_qp_ex`, which leaves plain requests to `ibv_create_qp`.
    ///
    /// # Safety
    /// `parents` must keep alive all that `init` points to.
    unsafe fn create(
        context: &Context,
        mut init: ibv_qp_init_attr_ex,
        parents: impl Send + Sync + 'static,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise; the extended attributes start with the plain ones.
        let handle = unsafe {
            let raw = if init.comp_mask == IBV_QP_INIT_ATTR_PD {
                (verbs().ibv_create_qp)(init.pd, (&raw mut init).cast())
            } else {
                offered((*context.extended()).create_qp_ex)?(context.raw(), &mut init)
            };
            Handle::adopt(raw, verbs().ibv_destroy_qp, parents)
        }?;
        Ok(Self { handle, context: context.clone(), granted: init.cap })
    }
}

impl Pd {
    pub fn create_qp(&self, config: &QpConfig) -> io::Result<Qp> {
        // SAFETY: nothing is changed.
        unsafe { self.create_qp_with(config, |_| {}) }
    }

    /// As [`Pd::create_qp`], with attributes that [`QpConfig`] lacks.
    ///
    /// # Safety
    /// Whatever `adjust` points the attributes to must outlive the QP.
    pub unsafe fn create_qp_with(
        &self,
        config: &QpConfig,
        adjust: impl FnOnce(&mut ibv_qp_init_attr_ex),
    ) -> io::Result<Qp> {
        let send_ops = if config.send_ops == 0 { 0 } else { IBV_QP_INIT_ATTR_SEND_OPS_FLAGS };
        let receives = config.kind != IBV_QPT_XRC_SEND;
        let mut init = ibv_qp_init_attr_ex {
            send_cq: config.send_cq.raw(),
            recv_cq: if receives { config.recv_cq.raw() } else { null_mut() },
            srq: config.srq.as_ref().map_or(null_mut(), Srq::raw),
            cap: ibv_qp_cap {
                max_send_wr: config.send_depth,
                max_recv_wr: config.recv_depth,
                max_send_sge: config.send_sges,
                max_recv_sge: config.recv_sges,
                max_inline_data: config.inline,
            },
            qp_type: config.kind,
            sq_sig_all: config.signal_all.into(),
            comp_mask: IBV_QP_INIT_ATTR_PD | send_ops,
            pd: self.raw(),
            send_ops_flags: config.send_ops,
            ..Default::default()
        };
        adjust(&mut init);
        // SAFETY: the configuration holds the CQs and the SRQ.
        unsafe { Qp::create(self.context(), init, (config.clone(), self.clone())) }
    }
}

impl Xrcd {
    /// Makes the receiving end of an XRC connection.
    pub fn create_qp(&self) -> io::Result<Qp> {
        let init = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd: self.raw(),
            ..Default::default()
        };
        // SAFETY: the QP depends on this domain alone.
        unsafe { Qp::create(self.context(), init, self.clone()) }
    }

    /// Takes another reference to a receiving QP of this domain.
    pub fn open_qp(&self, number: u32) -> io::Result<Qp> {
        let mut attributes = ibv_qp_open_attr {
            comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
            qp_num: number,
            xrcd: self.raw(),
            qp_context: null_mut(),
            qp_type: IBV_QPT_XRC_RECV,
        };
        let context = self.context().clone();
        // SAFETY: the QP depends on this domain alone.
        let handle = unsafe {
            let raw = offered((*context.extended()).open_qp)?(context.raw(), &mut attributes);
            Handle::adopt(raw, verbs().ibv_destroy_qp, self.clone())
        }?;
        Ok(Qp { handle, context, granted: ibv_qp_cap::default() })
    }
}

impl Qp {
    #[inline]
    pub fn raw(&self) -> *mut ibv_qp {
        self.handle.raw()
    }

    /// The `ibv_wr_*` interface, if the QP was made with `send_ops`.
    pub fn raw_ex(&self) -> Option<*mut ibv_qp_ex> {
        // SAFETY: the QP is alive.
        Some(unsafe { (verbs().ibv_qp_to_qp_ex)(self.raw()) }).filter(|raw| !raw.is_null())
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is alive.
        unsafe { (*self.raw()).qp_num }
    }

    /// `IBV_QPT_*`.
    pub fn kind(&self) -> ibv_qp_type {
        // SAFETY: the QP is alive.
        unsafe { (*self.raw()).qp_type }
    }

    /// The capacities written back at creation.
    pub fn granted(&self) -> ibv_qp_cap {
        self.granted
    }

    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the QP is alive.
        check(unsafe { (verbs().ibv_modify_qp)(self.raw(), &mut attributes, mask as i32) })
    }

    /// Makes a transition that needs no attribute, such as those to ERR and RESET.
    pub fn move_to(&self, qp_state: ibv_qp_state) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    pub fn query(&self, mask: u32) -> io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (mut now, mut initial) = Default::default();
        // SAFETY: the QP is alive.
        check(unsafe { (verbs().ibv_query_qp)(self.raw(), &mut now, mask as i32, &mut initial) })?;
        Ok((now, initial))
    }

    pub fn state(&self) -> io::Result<ibv_qp_state> {
        Ok(self.query(IBV_QP_STATE)?.0.qp_state)
    }

    pub fn post_send(&self, requests: &[SendWr]) -> Result<(), PostError> {
        self.post_send_list(&mut SendList::new(requests))
    }

    pub fn post_recv(&self, requests: &[RecvWr]) -> Result<(), PostError> {
        self.post_recv_list(&mut RecvList::new(requests))
    }

    #[inline]
    pub fn post_send_list(&self, list: &mut SendList) -> Result<(), PostError> {
        let post = self.context.ops().post_send.expect("libibverbs fills every operation");
        // SAFETY: the QP is alive, and the list borrows the memory that inline requests read.
        list.post(|first, bad| unsafe { post(self.raw(), first, bad) })
    }

    #[inline]
    pub fn post_recv_list(&self, list: &mut RecvList) -> Result<(), PostError> {
        let post = self.context.ops().post_recv.expect("libibverbs fills every operation");
        // SAFETY: the QP is alive and the list is well formed.
        list.post(|first, bad| unsafe { post(self.raw(), first, bad) })
    }
}
