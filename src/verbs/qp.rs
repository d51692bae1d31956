//! Connecting, querying and destroying QPs.
//!
//! A *queue pair* (QP) is one end of a connection: a send queue (SQ) and a receive queue (RQ). A
//! program connects it by moving it through these states with `ibv_modify_qp`:
//!
//! | State | The program gives | The QP may then |
//! |---|---|---|
//! | RESET | | Do nothing. A new QP is here |
//! | INIT | What the peer may do to our memory | Hold receives |
//! | RTR, ready to receive | The peer's address and QP number | Receive |
//! | RTS, ready to send | Timeouts, and how often to retry | Send |
//!
//! In SQD the QP finishes its sends and starts no more. In ERR, each request completes at once with
//! an error, which is called *flushing* it. A move to RESET drops the requests, so that the QP can
//! be connected again. The kernel's `qp_state_table` lists the moves that are allowed.
//!
//! In most moves we tell the kernel, and then our queues follow.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rdma_core_sys::verbs::*;

use super::context::OpenContext;
use super::object::{Object, Owned};
use super::outcome::{NULL_ARGUMENT, contain, status, status_of};
use super::qp_state::QpState;
use super::queues::{Qp, Queues};
use crate::kernel::qp::KernelQp;
use crate::os::error::Result;
use crate::os::lock::{Guard, Patience};
use crate::workarounds::hidden_state::{HiddenState, check_move};
use crate::workarounds::iwarp;

pub extern "C" fn modify_qp(
    qp: Object<Qp>,
    attributes: Option<&ibv_qp_attr>,
    mask: c_int,
) -> c_int {
    status("ibv_modify_qp", || {
        let (attributes, mask) = (attributes.ok_or(NULL_ARGUMENT)?, mask as u32);
        let Some(mut state) = qp.lock_state() else {
            return qp.in_kernel().modify(attributes, mask);
        };
        match &mut *state {
            QpState::Roce { state, kernel } => modify_roce(qp, state, kernel, attributes, mask),
            QpState::XrcTarget(target) => target.modify(qp.in_kernel(), attributes, mask),
            QpState::Iwarp => {
                if mask & IBV_QP_STATE != 0 && attributes.qp_state == IBV_QPS_RESET {
                    iwarp::stop_if_in_use(qp.in_kernel(), qp.pair()?.has_outstanding_receives())?;
                }
                qp.in_kernel().modify(attributes, mask)
            }
        }
    })
}

/// If this fails, the QP is in the state that it was in.
fn modify_roce(
    object: Object<Qp>,
    state: &mut ibv_qp_state,
    kernel: &mut HiddenState,
    attributes: &ibv_qp_attr,
    mask: u32,
) -> Result<()> {
    let (qp, queues) = (object.in_kernel(), object.pair()?);
    let (from, to) = (*state, if mask & IBV_QP_STATE != 0 { attributes.qp_state } else { *state });
    check_move(qp, from, to, mask)?;
    let (context, has_new_path) = (OpenContext::of(object), mask & IBV_QP_AV != 0);
    let is_loopback = has_new_path.then(|| context.gids.is_loopback(qp, &attributes.ah_attr));
    match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => {
            kernel.leave_reset(qp)?;
            kernel.modify(qp, attributes, mask)?;
            // This may run out of memory. The kernel then has the QP in INIT, which is also where
            // it has a QP that the program sees in RESET.
            queues.restart()?;
        }
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            kernel.modify(qp, attributes, mask)?;
            // The NIC hears of the QP only now, so it has missed the doorbells of earlier receives.
            queues.announce_receives()?;
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            kernel.modify(qp, attributes, mask)?;
            queues.open_sends()?;
        }
        (IBV_QPS_RTS, IBV_QPS_SQD) => {
            // Set first, as another thread may read the event before the command returns.
            object.is_draining.store(queues.has_outstanding_sends(), Relaxed);
            kernel.modify(qp, attributes, mask)?;
        }
        (_, IBV_QPS_ERR) => {
            kernel.enter_error(qp)?;
            if from == IBV_QPS_INIT {
                // On its way to ERR, the QP has become its own peer.
                queues.set_loopback(true)?;
                queues.announce_receives()?;
            }
            if from <= IBV_QPS_RTR {
                queues.open_sends()?;
            }
        }
        (_, IBV_QPS_RESET) => {
            let was_connected = matches!(from, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD);
            queues.reset(was_connected, || kernel.reset(qp))?;
        }
        _ => kernel.modify(qp, attributes, mask)?,
    }
    *state = to;
    is_loopback.map_or(Ok(()), |is_loopback| queues.set_loopback(is_loopback))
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
        match qp.lock_state().as_deref_mut() {
            Some(QpState::Roce { state, kernel }) => {
                kernel.query(qp.in_kernel(), *state, attributes)?;
                // The kernel says that a QP is draining for as long as it is in SQD.
                let is_draining = *state == IBV_QPS_SQD && qp.is_draining.load(Relaxed);
                attributes.sq_draining &=
                    u8::from(is_draining && qp.pair()?.has_outstanding_sends());
            }
            Some(QpState::XrcTarget(target)) => _ = target.query(qp.in_kernel(), attributes)?,
            Some(QpState::Iwarp) | None => qp.in_kernel().query(attributes)?,
        }
        // The kernel does not know what our queues hold, and says that every QP signals all sends.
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
    let (qp, is_inherited) = (owned.object(), owned.object().is_inherited());

    // 1. Make sure that the kernel will free the QP's number.
    contain(|| {
        if let Ok(mut state) = qp.state.lock(Patience::Limited) {
            state.prepare_to_destroy(qp.in_kernel());
        }
        Ok(())
    })?;

    // 2. Have the kernel destroy it. The NIC flushes its requests, and writes no CQE for it after
    //    that. The thread may be cancelled in this step, as with the stock provider.
    // SAFETY: if this succeeds, the rest cannot fail.
    unsafe { qp.in_kernel().destroy() }?;

    contain(|| {
        // SAFETY: the kernel has destroyed it.
        let Qp { queues, reservations, domain, .. } = unsafe { owned.into_body() };

        // 3. Take its CQEs out of its CQs, and free its rings. A forked child leaves these alone:
        //    its CQs are stale copies, whose locks may belong to threads that it does not have.
        match queues {
            Queues::Pair(pair) if is_inherited => mem::forget(pair),
            Queues::Pair(pair) => pair.destroy(),
            Queues::None => {}
        }

        // 4. Give back its room in the CQs, and let its parent domain be freed.
        drop((reservations, domain));
        Ok(())
    })
}

impl<'a> Object<'a, Qp> {
    /// `None` if the lock is held by a verb that will never go on: one that a signal handler has
    /// interrupted in order to exit, or one in a thread that a fork left behind. The caller then
    /// gives its command straight to the kernel, as the stock provider would.
    fn lock_state(self) -> Option<Guard<'a, QpState>> {
        let patience = if self.is_inherited() { Patience::Limited } else { Patience::Endless };
        self.body().state.lock(patience).ok()
    }

    fn in_kernel(self) -> KernelQp<'a> {
        // SAFETY: the kernel holds a QP for as long as its object is live.
        unsafe { KernelQp::from_raw(self.public()) }
    }
}
