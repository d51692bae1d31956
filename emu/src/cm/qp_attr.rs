//! The path and the queue pair attributes that follow from an id's state.

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config;
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::*;

use super::address::encode_address;
use super::id::{Id, State};

const PORT: u8 = 1;
const MTU: u32 = IBV_MTU_4096;
const IPV4_ROCE_V2_GID: u8 = 3;
const HOP_LIMIT: u8 = 64;
/// Exponents of 4.096 µs. The timeout allows for a packet's way there and back.
const PACKET_LIFETIME: u8 = 16;
const ACK_TIMEOUT: u8 = PACKET_LIFETIME + 1;
const EXACTLY: u8 = 2;
const UDP_QKEY: u32 = 0x0123_4567;

impl Id {
    fn peer_gid(&self) -> [u8; 16] {
        self.peer_nic.map(config::gid).unwrap_or_default()
    }

    pub fn route(&self) -> rdma_ucm_query_route_resp {
        let mut route = rdma_ucm_query_route_resp {
            src_addr: encode_address(self.source),
            dst_addr: encode_address(self.destination),
            ..Default::default()
        };
        let Some(nic) = self.nic else { return route };
        route.node_guid = u64::from_ne_bytes(config::node_guid(nic));
        route.port_num = PORT;
        route.num_paths = (self.state == State::RouteResolved || self.state.has_connected()).into();
        route.ib_route[0] = ib_user_path_rec {
            sgid: config::gid(nic),
            dgid: self.peer_gid(),
            pkey: 0xffff,
            reversible: 1,
            numb_path: 1,
            hop_limit: HOP_LIMIT,
            traffic_class: self.options.tos,
            mtu_selector: EXACTLY,
            mtu: MTU,
            rate_selector: EXACTLY,
            rate: IBV_RATE_25_GBPS as u8,
            packet_life_time_selector: EXACTLY,
            packet_life_time: self.options.ack_timeout.map_or(PACKET_LIFETIME, |t| t.max(1) - 1),
            ..Default::default()
        };
        route
    }

    /// The attributes that take this id's queue pair to `qp_state`.
    pub fn qp_attr(&self, qp_state: u32) -> Result<ib_uverbs_qp_attr> {
        use State::*;
        if self.nic.is_none() || qp_state > IBV_QPS_ERR {
            return Err(Errno::EINVAL);
        }
        let mut attr = ib_uverbs_qp_attr { qp_state, ..Default::default() };
        let knows_peer =
            matches!(self.state, RequestReceived | ReplySent | ReplyReceived | Established);
        let mask = match qp_state {
            _ if !self.state.has_connected() => self.init_attr(&mut attr),
            IBV_QPS_INIT if knows_peer || self.state == RequestSent => self.init_attr(&mut attr),
            IBV_QPS_RTR if knows_peer => self.receive_attr(&mut attr),
            IBV_QPS_RTS if knows_peer => self.send_attr(&mut attr),
            _ => return Err(Errno::EINVAL),
        };
        Ok(ib_uverbs_qp_attr { qp_attr_mask: IBV_QP_STATE | mask, ..attr })
    }

    fn init_attr(&self, attr: &mut ib_uverbs_qp_attr) -> u32 {
        attr.port_num = PORT;
        if self.qp_type == IBV_QPT_UD {
            attr.qkey = UDP_QKEY;
            return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
        }
        if self.state.has_connected() {
            attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
            if self.ours.responder_resources > 0 {
                attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
            }
        }
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
    }

    fn receive_attr(&self, attr: &mut ib_uverbs_qp_attr) -> u32 {
        attr.ah_attr.grh.dgid = self.peer_gid();
        attr.ah_attr.grh.sgid_index = IPV4_ROCE_V2_GID;
        attr.ah_attr.grh.hop_limit = HOP_LIMIT;
        attr.ah_attr.grh.traffic_class = self.options.tos;
        attr.ah_attr.is_global = 1;
        attr.ah_attr.port_num = PORT;
        attr.path_mtu = MTU;
        attr.dest_qp_num = self.theirs.qp_num;
        attr.rq_psn = self.ours.starting_psn;
        let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        if self.qp_type == IBV_QPT_XRC_SEND {
            return mask;
        }
        attr.max_dest_rd_atomic = self.ours.responder_resources;
        mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
    }

    fn send_attr(&self, attr: &mut ib_uverbs_qp_attr) -> u32 {
        attr.sq_psn = self.theirs.starting_psn;
        attr.timeout = self.options.ack_timeout.unwrap_or(ACK_TIMEOUT);
        let mask = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT;
        if self.qp_type == IBV_QPT_XRC_RECV {
            return mask;
        }
        attr.retry_cnt = self.ours.retry_count;
        attr.rnr_retry = self.theirs.rnr_retry_count;
        attr.max_rd_atomic = self.ours.initiator_depth;
        mask | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
    }
}
