//! The NIC as a forked child sees it.
//!
//! The child inherits its parent's handles, and can query, modify and destroy the objects. But the
//! kernel pinned the parent's pages for them, and the child has only copies of those. So the NIC
//! never sees what the child writes to an inherited ring or region, and the child never sees what
//! the NIC writes there.

use crate::nic::Nic;
use crate::pair::Qp;
use crate::queue::Queue;
use crate::recovery::{Recovery, RecoveryRecord};

/// The bit that marks an address as one in the pages of the parent process.
pub const IN_PARENT: u64 = 1 << 62;

impl Nic {
    /// Makes this a child's copy, in which every object that exists so far is in its parent's pages.
    pub fn leave_to_parent(&mut self) {
        for (_, cq) in &mut self.shared.cqs {
            cq.ring.address |= IN_PARENT;
            cq.record = RecoveryRecord::default();
        }
        for srq in self.shared.srqs.values_mut() {
            srq.spec.producers |= IN_PARENT;
        }
        self.shared.regions.iter_mut().for_each(|region| region.address |= IN_PARENT);
        self.qps.values_mut().for_each(Qp::leave_to_parent);
        self.shared.deadlines.clear();
        self.recovery = Recovery::default();
    }
}

impl Qp {
    pub(crate) fn leave_to_parent(&mut self) {
        fn leave<W>(queue: &mut Queue<W>) {
            queue.ring.address |= IN_PARENT;
            queue.record = RecoveryRecord::default();
        }
        self.sq.iter_mut().for_each(leave);
        self.rq.iter_mut().for_each(leave);
        self.connection.is_inherited = true;
    }
}
