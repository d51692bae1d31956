//! A RoCE QP's state in the kernel, which is not always the state that the program sees.
//!
//! The kernel has two faults that depend on a QP's state:
//!
//! - A QP that is destroyed in RESET never frees its number (`qed_roce_destroy_qp`), and a move to
//!   RESET frees a number that is still in use (see [`number`]). So we let no QP rest in RESET.
//! - The firmware has a QP as two halves. It learns of the *responder*, which receives, at RTR. It
//!   learns of the *requester*, which sends, at RTS. A move to ERR flushes only the halves that it
//!   knows (`qed_roce_modify_qp`). So we create both before that move.
//!
//! | The program | The kernel's QP |
//! |---|---|
//! | Creates a QP | Goes on to INIT at once. We call that *parking* it |
//! | Moves it from RESET to INIT | Is there already. A used one first goes through RESET |
//! | Moves it to RTR | Goes there, and only now gets its access flags |
//! | Moves it to ERR | First goes to RTR, as its own peer, and to RTS, if it has not been there |
//! | Resets it | Stays in INIT if it is there, and otherwise goes to ERR |
//! | Destroys an XRC sender | First goes to RTS, as only then does Linux free its number |

use std::time::Instant;

use rdma_core_sys::verbs::*;

use super::query::SetAttributes;
use super::{gids, number};
use crate::kernel::qp::{KernelQp, PORT, TO_INIT, insist};
use crate::os::error::{Error, Result, require};

/// The access flags of a parked QP. They grant nothing, as the NIC hears of no QP before RTR. They
/// are unusual ones, so that other processes can tell that an XRC target is parked.
pub(super) const PARKED_ACCESS: u32 = IBV_ACCESS_REMOTE_ATOMIC;
/// The attributes that only the responder has.
const RESPONDER_ATTRIBUTES: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
/// The attributes that only the requester has.
const REQUESTER_ATTRIBUTES: u32 = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
/// The packet number that a QP expects while it is its own peer. No program is likely to send it.
const UNLIKELY_PSN: u32 = 0x5a_3c96;

pub struct HiddenState {
    /// The state that the kernel was last told of.
    pub(super) in_kernel: ibv_qp_state,
    /// The kernel has had the QP in RTS since it last had it in RESET.
    has_requester: bool,
    /// When the kernel's RESET freed the QP's number, if we have not taken that back.
    pub(super) number_freed_at: Option<Instant>,
    pub(super) set: SetAttributes,
}

/// Refuses what the kernel would, if it knew that the program has the QP in `from`. These are the
/// rows of its `qp_state_table` for the moves that it never sees, or sees from another state.
pub fn check_move(qp: KernelQp, from: ibv_qp_state, to: ibv_qp_state, mask: u32) -> Result<()> {
    // An XRC QP is only one half, and the kernel ignores the other half's attributes.
    let mask = match qp.qp_type() {
        IBV_QPT_XRC_SEND => mask & !RESPONDER_ATTRIBUTES,
        IBV_QPT_XRC_RECV => mask & !REQUESTER_ATTRIBUTES,
        _ => mask,
    };
    let is_allowed = match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => mask == TO_INIT,
        (IBV_QPS_RESET, _) if to != IBV_QPS_RESET => false,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => mask & !IBV_QP_STATE == 0,
        _ => true,
    };
    require(is_allowed, Error::invalid("the QP's state does not allow that move, or its mask"))
}

impl HiddenState {
    pub(super) fn new(in_kernel: ibv_qp_state) -> Self {
        let set = SetAttributes::default();
        Self { in_kernel, has_requester: false, number_freed_at: None, set }
    }

    /// Parks a QP that the kernel has just created.
    ///
    /// # Safety
    /// If this fails it has destroyed the QP, and nothing may use that afterwards.
    pub unsafe fn adopt(qp: KernelQp) -> Result<Self> {
        let mut state = Self::new(IBV_QPS_RESET);
        // SAFETY: the caller gives the QP up.
        state.park(qp).inspect_err(|_| _ = unsafe { qp.discard() })?;
        number::probe_if_crowded(qp);
        Ok(state)
    }

    /// Comes before the program's move from RESET to INIT. A QP that has been used goes through
    /// the kernel's RESET only now, so one that is reset and then destroyed never risks its number.
    pub fn leave_reset(&mut self, qp: KernelQp) -> Result<()> {
        if self.in_kernel == IBV_QPS_INIT {
            return Ok(());
        }
        let Self { in_kernel, has_requester, number_freed_at, .. } = self;
        let is_number_at_risk = match *in_kernel {
            IBV_QPS_RESET => number_freed_at.is_some(),
            // No kernel frees the number of an XRC sender that the firmware never knew.
            _ => qp.qp_type() != IBV_QPT_XRC_SEND || *has_requester,
        };
        let mut reset = || {
            if *in_kernel != IBV_QPS_RESET {
                qp.move_to(IBV_QPS_RESET)?;
            }
            (*in_kernel, *has_requester) = (IBV_QPS_RESET, false);
            Ok(())
        };
        if is_number_at_risk { number::keep(qp, number_freed_at, reset) } else { reset() }?;
        self.park(qp)
    }

    /// Makes any change but a move to RESET or to ERR.
    pub fn modify(&mut self, qp: KernelQp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let to = if mask & IBV_QP_STATE != 0 { attributes.qp_state } else { self.in_kernel };
        let mut told = ibv_qp_attr { qp_state: to, ..*attributes };
        if mask & IBV_QP_ACCESS_FLAGS == 0 {
            told.qp_access_flags = self.set.access_flags();
        }
        // A device has one port and one partition key, so the access flags are all that a move to
        // INIT can change. They are sent with the move to RTR. So this move needs no command, which
        // makes up for the one that parking has cost.
        let changes_only_access = mask & !TO_INIT == 0
            && (mask & IBV_QP_PORT == 0 || attributes.port_num == PORT)
            && (mask & IBV_QP_PKEY_INDEX == 0 || attributes.pkey_index == 0);
        match (self.in_kernel, to) {
            (IBV_QPS_INIT, IBV_QPS_INIT) if changes_only_access => {}
            (IBV_QPS_INIT, IBV_QPS_RTR) => self.tell(qp, &told, mask | IBV_QP_ACCESS_FLAGS)?,
            _ => self.tell(qp, &told, mask)?,
        }
        self.set.record(attributes, mask);
        Ok(())
    }

    /// The program's move to RESET. The NIC stops using the QP, and the rest waits for `leave_reset`.
    pub fn reset(&mut self, qp: KernelQp) -> Result<()> {
        require(self.number_freed_at.is_none(), number::TAKEN)?;
        match self.in_kernel {
            IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_ERR => Ok(()),
            // A sender in RTR would never free its number.
            _ if qp.qp_type() == IBV_QPT_XRC_SEND => self.enter_error(qp),
            // Unlike RESET, this also completes an SRQ's receive that a message is filling.
            _ => self.tell_state(qp, IBV_QPS_ERR, 0),
        }
    }

    /// The program's move to ERR, which must flush both queues.
    pub fn enter_error(&mut self, qp: KernelQp) -> Result<()> {
        require(self.number_freed_at.is_none(), number::TAKEN)?;
        // A target has no queue of its own to flush.
        if qp.qp_type() != IBV_QPT_XRC_RECV {
            self.create_both_halves(qp)?;
        }
        self.tell_state(qp, IBV_QPS_ERR, 0)
    }

    /// Answers for a QP that the program has in `state`.
    pub fn query(&self, qp: KernelQp, state: ibv_qp_state, answer: &mut ibv_qp_attr) -> Result<()> {
        self.set.query(qp, state, answer)
    }

    /// Brings the QP to a state in which destroying it frees its number. If the kernel keeps
    /// refusing, the number is lost, which is no reason to refuse the destroy.
    pub fn prepare_to_destroy(&mut self, qp: KernelQp) {
        if self.in_kernel == IBV_QPS_RESET && self.number_freed_at.is_none() {
            let _ = self.park(qp);
        }
        if qp.qp_type() == IBV_QPT_XRC_SEND && self.number_freed_at.is_none() {
            // `qed_roce_sp_destroy_qp_responder` frees nothing for a QP that has no responder.
            let _ = insist(|| self.create_both_halves(qp));
        }
    }

    /// Moves the QP to INIT, where its destruction or the death of the process frees its number.
    pub(super) fn park(&mut self, qp: KernelQp) -> Result<()> {
        insist(|| qp.move_to_init(PARKED_ACCESS))?;
        self.in_kernel = IBV_QPS_INIT;
        Ok(())
    }

    /// Takes a QP in INIT or RTR on to RTS. Its SQ is empty, so it sends nothing. On a port with no
    /// usable GID it stays in INIT, and is then never flushed, as with the stock provider.
    fn create_both_halves(&mut self, qp: KernelQp) -> Result<()> {
        if self.in_kernel == IBV_QPS_INIT {
            for entry in gids::in_use(qp) {
                match entry.and_then(|(index, gid)| self.connect_to_itself(qp, index, gid)) {
                    Ok(()) => break,
                    Err(error) if error.errno == libc::ENOMEM => return Err(error),
                    // The kernel may find no route from this GID, and one from the next.
                    Err(_) => {}
                }
            }
        }
        if self.in_kernel == IBV_QPS_RTR {
            let required = IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | REQUESTER_ATTRIBUTES;
            self.tell_state(qp, IBV_QPS_RTS, required)?;
        }
        Ok(())
    }

    /// Moves the QP to RTR as its own peer, with no remote access. A card's first GID is link-local
    /// and RoCE v1, for which the kernel needs neither a route nor a link that is up.
    fn connect_to_itself(&mut self, qp: KernelQp, sgid_index: u8, gid: [u8; 16]) -> Result<()> {
        let dgid = ibv_gid { raw: gid };
        let grh = ibv_global_route { dgid, sgid_index, hop_limit: 1, ..Default::default() };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_256,
            dest_qp_num: qp.number(),
            rq_psn: UNLIKELY_PSN,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.tell(qp, &attributes, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | path | RESPONDER_ATTRIBUTES)
    }

    /// Makes a move, with zero for each of the attributes in `zeroed`.
    fn tell_state(&mut self, qp: KernelQp, qp_state: ibv_qp_state, zeroed: u32) -> Result<()> {
        self.tell(qp, &ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE | zeroed)
    }

    /// Sends the command. `attributes` has the state after it, whether or not the mask names that.
    pub(super) fn tell(&mut self, qp: KernelQp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        qp.modify(attributes, mask)?;
        self.in_kernel = attributes.qp_state;
        self.has_requester |= self.in_kernel == IBV_QPS_RTS;
        Ok(())
    }
}
