//! A RoCE QP's state in the kernel, which is not always the one that the program asked for.
//!
//! Linux's `qed` mishandles the number of a QP in RESET (see [`super::number`]), so none rests there.
//! And the firmware flushes only the halves of a QP that it knows: the responder from RTR on, and
//! the requester from RTS on.
//!
//! | The program | The kernel |
//! |---|---|
//! | Creates a QP | It goes to INIT |
//! | Resets it | It stays in INIT if it is there, and otherwise goes to ERR |
//! | Moves it from RESET to INIT | If it is in ERR: RESET, its number is taken back, and INIT |
//! | Moves it to ERR | It goes through RTR, facing itself, and RTS, if it has not been there |
//! | Destroys an XRC sender | Likewise, as only then does Linux free its number |

use std::time::Instant;

use rdma_core_sys::verbs::*;

use super::gids;
use super::number::{self, Claim};
use super::probe::AtReset;
use crate::kernel::qp::{KernelQp, PORT, TO_INIT};
use crate::os::error::{Error, Result, require};

const TAKEN: Error = Error {
    errno: libc::EBUSY,
    reason: "the kernel freed the QP's number, and another QP has it; create a new QP",
};
const ILLEGAL_MOVE: Error = Error::invalid("the QP's state does not allow that move, or its mask");

const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
/// Other processes can open an XRC target, and see only its state in the kernel. So a target that
/// waits in the kernel's INIT gets these unusual access flags, which they take to mean RESET.
const WAITING_TARGET: u32 = IBV_ACCESS_REMOTE_ATOMIC;
/// The attributes that only the responder has, and those that only the requester has.
const RESPONDING: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
const REQUESTING: u32 = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
/// What a QP that faces itself expects next: nothing that a program is likely to start from.
const UNLIKELY_PSN: u32 = 0x5a_3c96;
/// The low half of a QP's number is its icid, and a port's icids end at 16,384. The kernel gives out
/// the lowest that is free, so one this high shows that half are taken.
const CROWDED_ICID: u16 = 8192;

pub struct State {
    /// The state that the program last asked for.
    program: ibv_qp_state,
    /// The state that the kernel was last told of.
    kernel: ibv_qp_state,
    /// The QP's access flags, as the program set them.
    access: u32,
    /// The kernel has had it in RTS since its last RESET there.
    has_requester: bool,
    /// We have made it its own peer, and the program has not given it another since.
    faces_itself: bool,
    /// This handle gave the target the flags [`WAITING_TARGET`], and has seen no change since.
    has_marked: bool,
    /// When the kernel's RESET freed its number, if we have not taken that back.
    lost_number_at: Option<Instant>,
}

impl State {
    /// For a QP that the kernel has just created.
    pub fn created() -> Self {
        Self {
            program: IBV_QPS_RESET,
            kernel: IBV_QPS_RESET,
            access: 0,
            has_requester: false,
            faces_itself: false,
            has_marked: false,
            lost_number_at: None,
        }
    }

    /// For another handle of an XRC target, whose state is asked for whenever it matters.
    pub fn opened() -> Self {
        Self { program: IBV_QPS_UNKNOWN, kernel: IBV_QPS_UNKNOWN, ..Self::created() }
    }

    /// Takes charge of a QP that the kernel has just created.
    pub fn adopt(&mut self, qp: KernelQp) -> Result<()> {
        self.park(qp)?;
        if qp.origin().number as u16 >= CROWDED_ICID {
            // The probe needs free numbers, and by the first reuse there may be none.
            let _ = number::at_reset(qp);
        }
        Ok(())
    }

    pub fn has_peer(&self) -> bool {
        self.kernel > IBV_QPS_INIT && !self.faces_itself
    }

    pub fn modify(&mut self, qp: KernelQp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let qp_type = qp.origin().qp_type;
        let is_target = qp_type == IBV_QPT_XRC_RECV;
        if is_target {
            self.query(qp, &mut ibv_qp_attr::default())?;
            // Another handle may have asked for the very flags that stand for RESET.
            if self.kernel == IBV_QPS_INIT && !self.has_marked {
                self.program = IBV_QPS_INIT;
            }
        }
        // An XRC QP is only one half, and the kernel ignores the other half's attributes.
        let heeded = match qp_type {
            IBV_QPT_XRC_SEND => mask & !RESPONDING,
            IBV_QPT_XRC_RECV => mask & !REQUESTING,
            _ => mask,
        };
        let wanted = if mask & IBV_QP_STATE != 0 { attributes.qp_state } else { self.program };
        match wanted {
            IBV_QPS_RESET | IBV_QPS_ERR if heeded & !IBV_QP_STATE != 0 => return Err(ILLEGAL_MOVE),
            IBV_QPS_RESET => self.reset(qp)?,
            IBV_QPS_ERR if self.program != IBV_QPS_RESET => self.enter_error(qp)?,
            _ => {
                let is_first_move = wanted == IBV_QPS_INIT && heeded == TO_INIT;
                require(self.program != IBV_QPS_RESET || is_first_move, ILLEGAL_MOVE)?;
                // A target in ERR may have been reset through another handle, which leaves no mark.
                let may_be_reset = is_target && is_first_move && self.kernel == IBV_QPS_ERR;
                if self.program <= IBV_QPS_INIT && self.kernel != IBV_QPS_INIT || may_be_reset {
                    self.renew(qp)?;
                }
                self.tell(qp, &ibv_qp_attr { qp_state: wanted, ..*attributes }, mask)?;
                if mask & IBV_QP_ACCESS_FLAGS != 0 {
                    self.access = attributes.qp_access_flags & REMOTE_ACCESS;
                }
                self.faces_itself &= mask & IBV_QP_AV == 0;
            }
        }
        self.program = wanted;
        Ok(())
    }

    /// Shows the QP as the program left it.
    pub fn query(&mut self, qp: KernelQp, attributes: &mut ibv_qp_attr) -> Result<()> {
        let qp_type = qp.origin().qp_type;
        let is_idle = matches!(self.program, IBV_QPS_RESET | IBV_QPS_ERR);
        match qp.query(attributes) {
            // Linux cannot query a sender that has a requester, which may be our own doing.
            Err(error) if error.errno == libc::EINVAL && qp_type == IBV_QPT_XRC_SEND && is_idle => {
                *attributes = ibv_qp_attr { port_num: PORT, ..Default::default() };
                (attributes.qp_state, attributes.cur_qp_state) = (self.program, self.program);
            }
            answer => answer?,
        }
        if qp_type == IBV_QPT_XRC_RECV {
            self.follow_target(attributes);
        }
        if self.program != self.kernel {
            (attributes.qp_state, attributes.cur_qp_state) = (self.program, self.program);
        }
        if self.faces_itself {
            (attributes.dest_qp_num, attributes.rq_psn) = (0, 0);
            attributes.ah_attr.grh = ibv_global_route::default();
        }
        if self.faces_itself || self.program == IBV_QPS_RESET {
            attributes.qp_access_flags = attributes.qp_access_flags & !REMOTE_ACCESS | self.access;
        }
        Ok(())
    }

    /// Brings the QP to where destroying it frees its number. A failure costs only that number.
    pub fn prepare_to_destroy(&mut self, qp: KernelQp) {
        let qp_type = qp.origin().qp_type;
        if qp_type == IBV_QPT_XRC_RECV && self.kernel == IBV_QPS_RESET {
            let _ = self.query(qp, &mut ibv_qp_attr::default());
        }
        if self.kernel == IBV_QPS_RESET && self.lost_number_at.is_none() {
            let _ = self.park(qp);
        }
        if qp_type == IBV_QPT_XRC_SEND {
            let _ = self.create_both_halves(qp);
        }
    }

    fn reset(&mut self, qp: KernelQp) -> Result<()> {
        require(self.lost_number_at.is_none(), TAKEN)?;
        match self.kernel {
            IBV_QPS_INIT if qp.origin().qp_type == IBV_QPT_XRC_RECV => {
                qp.move_to_init(WAITING_TARGET)?;
                self.has_marked = true;
            }
            IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_ERR => {}
            // Linux frees a sender's number only if it has had a requester.
            _ if qp.origin().qp_type == IBV_QPT_XRC_SEND => self.enter_error(qp)?,
            // Unlike RESET, this also completes an SRQ's receive that a message is filling.
            _ => self.tell_error(qp)?,
        }
        self.access = 0;
        Ok(())
    }

    fn enter_error(&mut self, qp: KernelQp) -> Result<()> {
        require(self.lost_number_at.is_none(), TAKEN)?;
        // A target has no queue of its own to flush.
        if qp.origin().qp_type != IBV_QPT_XRC_RECV {
            self.create_both_halves(qp)?;
        }
        self.tell_error(qp)
    }

    fn tell_error(&mut self, qp: KernelQp) -> Result<()> {
        self.tell(qp, &ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE)
    }

    /// Takes a QP in INIT or RTR on to RTS. Its SQ is empty, so it sends nothing. On a port with no
    /// usable GID it stays in INIT, and is then never flushed, as with the stock provider.
    fn create_both_halves(&mut self, qp: KernelQp) -> Result<()> {
        if self.kernel == IBV_QPS_INIT {
            // SAFETY: the context of a live QP is open.
            for (index, gid) in unsafe { gids::in_use(qp.origin().context) } {
                match self.face_itself(qp, index, gid) {
                    Ok(()) => break,
                    Err(error) if error.errno == libc::ENOMEM => return Err(error),
                    // The kernel may find no route from this GID, and one from the next.
                    Err(_) => {}
                }
            }
        }
        if self.kernel == IBV_QPS_RTR {
            // Zeros are what a query shows of these attributes before they are set.
            let ready = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() };
            self.tell(qp, &ready, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | REQUESTING)?;
        }
        Ok(())
    }

    /// Moves it to RTR as its own peer, with no remote access. A card's first GID is link-local and
    /// RoCE v1, for which the kernel needs neither a route nor a link that is up.
    fn face_itself(&mut self, qp: KernelQp, sgid_index: u8, gid: [u8; 16]) -> Result<()> {
        let dgid = ibv_gid { raw: gid };
        let grh = ibv_global_route { dgid, sgid_index, hop_limit: 1, ..Default::default() };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_256,
            dest_qp_num: qp.origin().number,
            rq_psn: UNLIKELY_PSN,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.tell(qp, &attributes, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | path | RESPONDING)?;
        self.faces_itself = true;
        Ok(())
    }

    /// Takes the QP through the kernel's RESET, so that the firmware forgets it, and on to INIT.
    fn renew(&mut self, qp: KernelQp) -> Result<()> {
        let needs_reset = self.kernel != IBV_QPS_RESET;
        // No kernel frees the number of an XRC sender that the firmware never knew.
        let is_freeable = qp.origin().qp_type != IBV_QPT_XRC_SEND || self.has_requester;
        let is_at_risk = if needs_reset { is_freeable } else { self.lost_number_at.is_some() };
        // The probe fails on a full card. The number is then searched for, in case it is freed.
        let needs_claim = is_at_risk && number::at_reset(qp) != Ok(AtReset::Kept);
        let claim = needs_claim.then(|| Claim::new(qp)).transpose()?;
        if needs_reset {
            qp.move_to(IBV_QPS_RESET)?;
            (self.kernel, self.has_requester) = (IBV_QPS_RESET, false);
            self.lost_number_at = needs_claim.then(Instant::now);
        }
        if let Some((claim, reset_at)) = claim.zip(self.lost_number_at) {
            require(claim.take_back(reset_at)? || number::at_reset(qp)? == AtReset::Kept, TAKEN)?;
        }
        self.lost_number_at = None;
        self.park(qp)
    }

    /// Moves it from the kernel's RESET to INIT, where its destruction or the death of the process
    /// frees its number.
    fn park(&mut self, qp: KernelQp) -> Result<()> {
        let is_target = qp.origin().qp_type == IBV_QPT_XRC_RECV;
        qp.move_to_init(if is_target { WAITING_TARGET } else { self.access })?;
        (self.kernel, self.has_marked) = (IBV_QPS_INIT, is_target);
        Ok(())
    }

    /// Passes a change on. `attributes` has the state after it, whether or not the mask names it.
    fn tell(&mut self, qp: KernelQp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        qp.modify(attributes, mask)?;
        self.kernel = attributes.qp_state;
        self.has_requester |= self.kernel == IBV_QPS_RTS;
        Ok(())
    }

    /// Any process that has opened an XRC target may have changed it.
    fn follow_target(&mut self, seen: &ibv_qp_attr) {
        let is_marked = seen.qp_access_flags & REMOTE_ACCESS == WAITING_TARGET;
        self.has_marked &= is_marked && seen.qp_state == IBV_QPS_INIT;
        let stands_for_reset = match seen.qp_state {
            IBV_QPS_INIT => is_marked && self.access != WAITING_TARGET,
            IBV_QPS_ERR => self.program == IBV_QPS_RESET && self.kernel == IBV_QPS_ERR,
            _ => false,
        };
        // A used target rests in the kernel's RESET only if some handle could not take its number
        // back. An unused one is new, from the stock provider.
        let is_used = seen.dest_qp_num != 0 || seen.qp_access_flags & REMOTE_ACCESS != 0;
        match seen.qp_state {
            IBV_QPS_RESET if is_used && self.kernel != IBV_QPS_RESET => {
                self.lost_number_at = Some(Instant::now());
            }
            IBV_QPS_RESET => {}
            _ => self.lost_number_at = None,
        }
        self.kernel = seen.qp_state;
        self.program = if stands_for_reset { IBV_QPS_RESET } else { seen.qp_state };
    }
}
