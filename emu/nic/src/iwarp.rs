//! Connects iWARP QPs, for which the model has no connection manager.
//!
//! QPs are paired in the order in which they become ready to send, and speak RoCE to each other.
//! Until it has a peer, a QP is connected to itself.

use crate::nic::Nic;
use crate::qp::{Attributes, State};
use crate::region::Access;

/// Reads and atomics in flight on a QP.
pub const MAX_FETCHES: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAddress {
    pub nic: usize,
    pub icid: u16,
}

/// Takes note that `qp` goes to `state`. Gives the QPs to put in that state, in order.
///
/// `unpaired` is the QP that is ready to send and has no peer yet.
pub fn plan(
    nics: &[Nic],
    unpaired: &mut Option<QpAddress>,
    qp: QpAddress,
    state: State,
) -> Vec<(QpAddress, Attributes)> {
    let nic = &nics[qp.nic];
    let was_connected =
        matches!(nic.qp_state(qp.icid), Some(State::ReadyToSend | State::Draining { .. }));
    if state != State::ReadyToSend || was_connected {
        unpaired.take_if(|unpaired| *unpaired == qp && state != State::ReadyToSend);
        return vec![(qp, nic.qp_attributes(qp.icid).unwrap_or_default())];
    }
    // One that has already sent to itself stays that way.
    match unpaired.take().filter(|peer| !nics[peer.nic].has_sent(peer.icid)) {
        Some(peer) => vec![(peer, towards(nics, qp)), (qp, towards(nics, peer))],
        None => {
            *unpaired = Some(qp);
            vec![(qp, towards(nics, qp))]
        }
    }
}

fn towards(nics: &[Nic], peer: QpAddress) -> Attributes {
    let nic = &nics[peer.nic];
    Attributes {
        peer: nic.address.into(),
        peer_qp_number: nic.qp_number(peer.icid),
        access: Access(Access::REMOTE_WRITE.0 | Access::REMOTE_READ.0 | Access::REMOTE_ATOMIC.0),
        timeout: 12,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 12,
        max_fetches: MAX_FETCHES,
        ..Attributes::default()
    }
}
