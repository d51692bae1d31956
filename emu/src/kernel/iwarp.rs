//! Changes the state of iWARP QPs, which the NIC model pairs within this process.

use qedr_nic::State;
pub use qedr_nic::iwarp::QpAddress;

use crate::machine::Machine;

pub fn change_state(machine: &mut Machine, qp: QpAddress, state: State) {
    for (qp, attributes) in qedr_nic::iwarp::plan(&machine.nics, &mut machine.unpaired, qp, state) {
        let (nic, mut host) = machine.nic(qp.nic);
        nic.modify_qp(&mut host, qp.icid, state, attributes);
    }
}
