//! Connects iWARP QPs, for which the emulator has no connection manager.
//!
//! The QPs of a process are paired in the order in which they become ready to send, and speak RoCE
//! to each other. Until it has a peer, a QP is connected to itself.

use qedr_nic::{Access, Attributes, State};

use super::device::MAX_FETCHES;
use crate::machine::Machine;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct QpAddress {
    pub nic: usize,
    pub icid: u16,
}

pub fn change_state(machine: &mut Machine, qp: QpAddress, state: State) {
    let nic = &machine.nics[qp.nic];
    let was_connected =
        matches!(nic.qp_state(qp.icid), Some(State::ReadyToSend | State::Draining { .. }));
    if state == State::ReadyToSend && !was_connected {
        // One that has already sent to itself stays that way.
        match machine.unpaired.take().filter(|peer| !machine.nics[peer.nic].has_sent(peer.icid)) {
            Some(peer) => {
                connect(machine, peer, qp);
                connect(machine, qp, peer);
            }
            None => {
                connect(machine, qp, qp);
                machine.unpaired = Some(qp);
            }
        }
    } else {
        machine.unpaired.take_if(|unpaired| *unpaired == qp && state != State::ReadyToSend);
        let (nic, mut host) = machine.nic(qp.nic);
        let attributes = nic.qp_attributes(qp.icid).unwrap_or_default();
        nic.modify_qp(&mut host, qp.icid, state, attributes);
    }
}

fn connect(machine: &mut Machine, qp: QpAddress, peer: QpAddress) {
    let attributes = Attributes {
        peer: machine.config.addresses[peer.nic],
        peer_qp_number: machine.nics[peer.nic].qp_number(peer.icid),
        access: Access(Access::REMOTE_WRITE.0 | Access::REMOTE_READ.0 | Access::REMOTE_ATOMIC.0),
        timeout: 12,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 12,
        max_fetches: MAX_FETCHES,
        ..Attributes::default()
    };
    let (nic, mut host) = machine.nic(qp.nic);
    nic.modify_qp(&mut host, qp.icid, State::ReadyToSend, attributes);
}
