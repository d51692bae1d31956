//! Right answers for `ibv_query_qp` on RoCE.
//!
//! The kernel gives the peer's GID in the firmware's form, forgets most of the path, and adds
//! LOCAL_WRITE to the access flags (`qedr_query_qp`). It refuses to answer for an XRC sender that
//! has reached RTS (`qed_roce_query_qp`). It also knows of moves that the program never made (see
//! [`hidden_state`](super::hidden_state)). So we remember what the program has set, and take from
//! the kernel only what the kernel or the NIC can change.

use std::net::Ipv4Addr;

use rdma_core_sys::verbs::*;

use crate::kernel::qp::{KernelQp, PORT};
use crate::os::error::Result;

pub const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
/// The NIC advances the packet numbers, and the kernel cuts the MTU to the link's.
const NOT_AS_SET: u32 = IBV_QP_RQ_PSN | IBV_QP_SQ_PSN | IBV_QP_PATH_MTU;

/// The last value that the program gave each attribute.
pub struct SetAttributes(ibv_qp_attr);

impl Default for SetAttributes {
    /// What the kernel reports for a new QP.
    fn default() -> Self {
        let ah_attr = ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
        Self(ibv_qp_attr { ah_attr, port_num: PORT, path_mtu: IBV_MTU_256, ..Default::default() })
    }
}

impl SetAttributes {
    pub fn record(&mut self, attributes: &ibv_qp_attr, mask: u32) {
        copy(attributes, &mut self.0, mask);
    }

    pub fn access_flags(&self) -> u32 {
        self.0.qp_access_flags
    }

    /// Answers for a QP that the program has in `state`.
    pub fn query(&self, qp: KernelQp, state: ibv_qp_state, answer: &mut ibv_qp_attr) -> Result<()> {
        match qp.query(answer) {
            Err(error) if error.errno == libc::EINVAL && qp.qp_type() == IBV_QPT_XRC_SEND => {
                *answer = self.0;
            }
            outcome => outcome?,
        }
        // The NIC moves a QP to ERR by itself when a request fails.
        let has_failed = state > IBV_QPS_INIT && answer.qp_state == IBV_QPS_ERR;
        answer.qp_state = if has_failed { IBV_QPS_ERR } else { state };
        answer.cur_qp_state = answer.qp_state;
        answer.sq_draining = (answer.qp_state == IBV_QPS_SQD).into();
        // The kernel names another peer only if we have made the QP its own.
        if answer.dest_qp_num != self.0.dest_qp_num {
            copy(&self.0, answer, NOT_AS_SET);
        }
        copy(&self.0, answer, !NOT_AS_SET);
        if state == IBV_QPS_RESET {
            answer.qp_access_flags = 0;
        }
        Ok(())
    }
}

fn copy(from: &ibv_qp_attr, to: &mut ibv_qp_attr, mask: u32) {
    macro_rules! fields {
        ($($bit:ident: $field:ident,)*) => {$(
            if mask & $bit != 0 {
                to.$field = from.$field;
            }
        )*};
    }
    fields! {
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_AV: ah_attr,
        IBV_QP_PATH_MTU: path_mtu,
        IBV_QP_DEST_QPN: dest_qp_num,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
        IBV_QP_TIMEOUT: timeout,
        IBV_QP_RETRY_CNT: retry_cnt,
        IBV_QP_RNR_RETRY: rnr_retry,
    }
}

/// For an XRC target, whose peer another process may have set. The firmware takes a GID as four
/// numbers in host order, and an IPv4 address as the first alone (`get_gid_info_from_table`).
pub fn decode_firmware_gid(gid: &mut ibv_gid) {
    // SAFETY: both members of the union are plain bytes.
    let bytes = unsafe { &mut gid.raw };
    for word in bytes.as_chunks_mut().0 {
        *word = u32::from_ne_bytes(*word).to_be_bytes();
    }
    let [a, b, c, d, rest @ ..] = *bytes;
    if rest == [0; 12] && [a, b, c, d] != [0; 4] {
        *bytes = Ipv4Addr::new(a, b, c, d).to_ipv6_mapped().octets();
    }
}
