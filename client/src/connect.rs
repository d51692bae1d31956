//! Connecting RC and XRC queue pairs without a connection manager.

use std::io;

use serde::{Deserialize, Serialize};

use crate::context::PORT;
use crate::sys::*;
use crate::{FULL_ACCESS, Qp};

/// What one end must tell the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub gid: [u8; 16],
    pub qp_num: u32,
}

/// The settings of a connection. Both ends need the same `mtu` and `first_psn`.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub gid_index: u8,
    /// `IBV_MTU_*`.
    pub mtu: ibv_mtu,
    pub first_psn: u32,
    /// What the peer may do, as `IBV_ACCESS_*`.
    pub access: u32,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub timeout: u8,
    pub retries: u8,
    /// 7 means for ever.
    pub rnr_retries: u8,
    pub min_rnr_timer: u8,
    pub reads_in_flight: u8,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            gid_index: 0,
            mtu: IBV_MTU_1024,
            first_psn: 0xff_ff00,
            access: FULL_ACCESS,
            timeout: 17,
            retries: 7,
            rnr_retries: 7,
            min_rnr_timer: 12,
            reads_in_flight: 16,
        }
    }
}

/// Connects two QPs of this process, which are in RESET or INIT.
pub fn connect_pair(a: &Qp, b: &Qp, link: &Link) -> io::Result<()> {
    a.connect(&b.endpoint(link)?, link)?;
    b.connect(&a.endpoint(link)?, link)
}

impl Qp {
    pub fn endpoint(&self, link: &Link) -> io::Result<Endpoint> {
        Ok(Endpoint { gid: self.context().gid(link.gid_index)?, qp_num: self.number() })
    }

    /// Goes from RESET or INIT to RTS; the receiving end of XRC stops at RTR.
    pub fn connect(&self, peer: &Endpoint, link: &Link) -> io::Result<()> {
        self.to_init(link)?;
        self.to_rtr(peer, link)?;
        if self.kind() == IBV_QPT_XRC_RECV { Ok(()) } else { self.to_rts(link) }
    }

    pub fn to_init(&self, link: &Link) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: PORT,
            qp_access_flags: link.access,
            ..Default::default()
        };
        let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        self.modify(attributes, mask)
    }

    pub fn to_rtr(&self, peer: &Endpoint, link: &Link) -> io::Result<()> {
        if self.context().is_iwarp() {
            return self.move_to(IBV_QPS_RTR);
        }
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            sgid_index: link.gid_index,
            hop_limit: 64,
            ..Default::default()
        };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: link.mtu,
            dest_qp_num: peer.qp_num,
            rq_psn: link.first_psn,
            max_dest_rd_atomic: link.reads_in_flight,
            min_rnr_timer: link.min_rnr_timer,
            ..Default::default()
        };
        let mut mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        if self.kind() != IBV_QPT_XRC_SEND {
            mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        }
        self.modify(attributes, mask)
    }

    pub fn to_rts(&self, link: &Link) -> io::Result<()> {
        if self.context().is_iwarp() {
            return self.move_to(IBV_QPS_RTS);
        }
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            timeout: link.timeout,
            retry_cnt: link.retries,
            rnr_retry: link.rnr_retries,
            sq_psn: link.first_psn,
            max_rd_atomic: link.reads_in_flight,
            ..Default::default()
        };
        let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attributes, IBV_QP_STATE | retrying | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }
}
