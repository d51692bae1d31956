//! Changing, querying and destroying QPs.

mod gids;
mod number;
mod probe;
mod spare;
mod state;

use std::ffi::c_int;
use std::mem;
use std::sync::{Mutex, MutexGuard};

use rdma_core_sys::verbs::*;

use self::state::State;
use super::context::OpenContext;
use super::object::{Object, Owned};
use super::outcome::{NULL_ARGUMENT, contain, status, status_of};
use super::queues::Qp;
use crate::kernel::qp::KernelQp;
use crate::os::error::{Error, Result, require};
use crate::os::mutex::lock;
use crate::queue::pair::Modification;

/// What we know of a QP's state in the kernel. On iWARP that is nothing, as the connection manager
/// changes the state without telling us.
#[derive(Default)]
pub struct KernelState(Option<Mutex<State>>);

impl KernelState {
    /// Runs `command`, which creates a QP in `header`, perhaps more than once. If this fails, there
    /// is no QP.
    ///
    /// # Safety
    /// `command` does so each time that it succeeds.
    pub unsafe fn create(
        context: OpenContext,
        header: *mut ibv_qp,
        is_xrc_target: bool,
        mut command: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        if context.iwarp {
            return command().map(|()| Self(None));
        }
        // SAFETY: the caller vouches for the command, and has yet to hand the QP out.
        unsafe {
            number::create(header, is_xrc_target, command)?;
            let mut state = State::created();
            let adopted = state.adopt(KernelQp::from_raw(header));
            let state = Self(Some(Mutex::new(state)));
            match adopted {
                Ok(()) => Ok(state),
                Err(error) => state.destroy(header).and(Err(error)),
            }
        }
    }

    /// For an XRC target that was opened.
    pub fn opened() -> Self {
        Self(Some(Mutex::new(State::opened())))
    }

    /// # Safety
    /// `header` is the live QP that this is for. If this succeeds, nothing uses it afterwards.
    pub unsafe fn destroy(&self, header: *mut ibv_qp) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = KernelQp::from_raw(header);
            self.lock().iter_mut().for_each(|state| state.prepare_to_destroy(qp));
            qp.destroy()
        }
    }

    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        self.0.as_ref().map(lock)
    }
}

pub extern "C" fn modify_qp(
    qp: Object<Qp>,
    attributes: Option<&ibv_qp_attr>,
    mask: c_int,
) -> c_int {
    status("ibv_modify_qp", || {
        let (attributes, mask) = (attributes.ok_or(NULL_ARGUMENT)?, mask as u32);
        let context = OpenContext::of(qp);
        let in_kernel = || match qp.kernel.lock() {
            Some(mut state) => state.modify(qp.in_kernel(), attributes, mask),
            None => modify_iwarp(qp, attributes, mask),
        };
        let Some(pair) = qp.pair().ok().filter(|_| !context.iwarp) else { return in_kernel() };
        let state = (mask & IBV_QP_STATE != 0).then_some(attributes.qp_state);
        let is_loopback = match state {
            // On its way to ERR, a QP with no peer becomes its own.
            Some(IBV_QPS_ERR) => qp.kernel.lock().is_some_and(|it| !it.has_peer()).then_some(true),
            _ => (mask & IBV_QP_AV != 0).then(|| gids::is_loopback(context, &attributes.ah_attr)),
        };
        pair.modify(Modification { state, is_loopback }, in_kernel)
    })
}

/// The kernel accepts RESET on iWARP, but never tells the firmware. So it is refused unless there
/// is nothing to undo: no connection, and no receive that has yet to be flushed.
fn modify_iwarp(qp: Object<Qp>, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
    if mask & IBV_QP_STATE != 0 && attributes.qp_state == IBV_QPS_RESET {
        let mut now = ibv_qp_attr::default();
        qp.in_kernel().query(&mut now)?;
        let is_unused = now.qp_state < IBV_QPS_RTS && !qp.pair()?.has_outstanding_receives();
        let in_use = Error::unsupported("iWARP cannot reset a QP in use; move it to ERR first");
        require(is_unused || now.qp_state == IBV_QPS_ERR, in_use)?;
    }
    qp.in_kernel().modify(attributes, mask)
}

/// The mask is only a hint, so everything is reported.
pub extern "C" fn query_qp(
    qp: Object<Qp>,
    attributes: Option<&mut ibv_qp_attr>,
    _mask: c_int,
    initial: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    status("ibv_query_qp", || {
        let (attributes, initial) = attributes.zip(initial).ok_or(NULL_ARGUMENT)?;
        let in_kernel = qp.in_kernel();
        match qp.kernel.lock() {
            Some(mut state) => state.query(in_kernel, attributes),
            None => in_kernel.query(attributes),
        }?;
        // The kernel does not know what our queues hold, and says that every QP signals all.
        attributes.cap = qp.capacity;
        let header = qp.public();
        // SAFETY: the QP is live, and libibverbs does not change these fields.
        *initial = unsafe {
            ibv_qp_init_attr {
                qp_context: (*header).qp_context,
                send_cq: (*header).send_cq,
                recv_cq: (*header).recv_cq,
                srq: (*header).srq,
                qp_type: (*header).qp_type,
                cap: qp.capacity,
                sq_sig_all: qp.sq_sig_all.into(),
            }
        };
        Ok(())
    })
}

pub extern "C" fn destroy_qp(qp: Owned<Qp>) -> c_int {
    status_of("ibv_destroy_qp", destroy(qp))
}

fn destroy(owned: Owned<Qp>) -> Result<()> {
    let qp = owned.object();
    let is_inherited = qp.is_inherited();
    contain(|| {
        qp.kernel.lock().iter_mut().for_each(|state| state.prepare_to_destroy(qp.in_kernel()));
        Ok(())
    })?;
    // SAFETY: the QP is freed below if this succeeds.
    unsafe { qp.in_kernel().destroy() }?;
    contain(|| {
        // SAFETY: the kernel has destroyed it.
        let Qp { queues, seats, domain, .. } = unsafe { owned.into_body() };
        if is_inherited {
            mem::forget(queues)
        } else {
            drop(queues)
        }
        drop((seats, domain));
        Ok(())
    })
}

impl<'a> Object<'a, Qp> {
    fn in_kernel(self) -> KernelQp<'a> {
        // SAFETY: the kernel holds a QP for as long as its object is live.
        unsafe { KernelQp::from_raw(self.public()) }
    }
}
