//! Modifying and querying queue pairs.

use std::net::{Ipv4Addr, Ipv6Addr};

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config::Device;
use qedr_emu_api::sysfs::{self, GidEntry};
use qedr_nic::packet::MASK_24;
use qedr_nic::{Access, Attributes, State};
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::*;

use super::caller::{Caller, require};
use super::device::{MAX_FETCHES, PORT};
use super::iwarp::{self, QpAddress};

type Settings = ib_uverbs_query_qp_resp;

/// The attributes that a transition needs, and those that it may also have.
///
/// Only InfiniBand may have an alternate path.
fn transition(from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    const PLACE: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const LIVE: u32 = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE;
    Some(match (from, to) {
        (_, IBV_QPS_RESET) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE, 0),
        (IBV_QPS_RESET, _) => return None,
        (_, IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (PATH | RESPONDING, PLACE & !IBV_QP_PORT),
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            (REQUESTING | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN, LIVE | IBV_QP_CUR_STATE)
        }
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (0, LIVE | IBV_QP_CUR_STATE),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => {
            (0, PLACE | LIVE | REQUESTING | RESPONDING | IBV_QP_AV | IBV_QP_TIMEOUT)
        }
        _ => return None,
    })
}

/// An XRC QP is only one half, and the other half's attributes are ignored.
const REQUESTING: u32 = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
const RESPONDING: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

fn check_transition(qp_type: u32, from: ibv_qp_state, to: ibv_qp_state, mask: u32) -> Result<u32> {
    let ignored = match qp_type {
        IB_UVERBS_QPT_XRC_INI => RESPONDING,
        IB_UVERBS_QPT_XRC_TGT => REQUESTING,
        _ => 0,
    };
    let (needed, optional) = transition(from, to).ok_or(Errno::EINVAL)?;
    let (missing, extra) = (needed & !mask, mask & !(needed | optional | IBV_QP_STATE));
    require((missing | extra) & !ignored == 0, Errno::EINVAL).map(|()| mask & !ignored)
}

/// The NIC that a path leads to. No address outside this host answers the kernel's ARP.
fn peer(path: &ib_uverbs_qp_dest, gids: &[GidEntry]) -> Result<Ipv4Addr> {
    let is_in_table = u32::from(path.sgid_index) < Device::default().gid_table_length();
    require(path.is_global != 0 && path.port_num == PORT && is_in_table, Errno::EINVAL)?;
    let from = gids.get(usize::from(path.sgid_index)).ok_or(Errno::ENODATA)?.gid;
    let to = Ipv6Addr::from(path.dgid);
    require(from.to_ipv4_mapped().is_some() == to.to_ipv4_mapped().is_some(), Errno::EINVAL)?;
    sysfs::owner_of(to).filter(Ipv4Addr::is_loopback).ok_or(Errno::ETIMEDOUT)
}

fn check_values(request: &ib_uverbs_modify_qp, mask: u32, iwarp: bool) -> Result<()> {
    let checks = [
        (IBV_QP_PORT, request.port_num == PORT),
        (IBV_QP_PKEY_INDEX, request.pkey_index == 0),
        (IBV_QP_AV, !iwarp),
        (
            IBV_QP_PATH_MTU,
            !iwarp && (IBV_MTU_256..=IBV_MTU_4096).contains(&request.path_mtu.into()),
        ),
    ];
    require(checks.iter().all(|(bit, holds)| mask & bit == 0 || *holds), Errno::EINVAL)
}

fn check_fetches(request: &ib_uverbs_modify_qp, mask: u32, iwarp: bool) -> Result<()> {
    let (most_sent, most_taken) = if iwarp { (MAX_FETCHES, MAX_FETCHES) } else { (51, 64) };
    let sends_more = mask & IBV_QP_MAX_QP_RD_ATOMIC != 0 && request.max_rd_atomic > most_sent;
    let takes_more =
        mask & IBV_QP_MAX_DEST_RD_ATOMIC != 0 && request.max_dest_rd_atomic > most_taken;
    require(!sends_more && !takes_more, Errno::EINVAL)
}

fn apply(settings: &mut Settings, request: &ib_uverbs_modify_qp, mask: u32) {
    macro_rules! take {
        ($($bit:ident: $field:ident),*) => {$(
            if mask & $bit != 0 {
                settings.$field = request.$field;
            }
        )*};
    }
    take! {
        IBV_QP_STATE: qp_state, IBV_QP_ACCESS_FLAGS: qp_access_flags, IBV_QP_AV: dest,
        IBV_QP_PATH_MTU: path_mtu, IBV_QP_TIMEOUT: timeout, IBV_QP_RETRY_CNT: retry_cnt,
        IBV_QP_RNR_RETRY: rnr_retry, IBV_QP_RQ_PSN: rq_psn, IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer, IBV_QP_DEST_QPN: dest_qp_num
    }
    settings.rq_psn &= MASK_24;
    settings.sq_psn &= MASK_24;
}

fn attributes(settings: &Settings, gids: &[GidEntry]) -> Attributes {
    Attributes {
        peer: peer(&settings.dest, gids).unwrap_or(Ipv4Addr::UNSPECIFIED).into(),
        peer_qp_number: settings.dest_qp_num & MASK_24,
        mtu: 128 << settings.path_mtu,
        access: Access(settings.qp_access_flags),
        rq_psn: settings.rq_psn,
        sq_psn: settings.sq_psn,
        timeout: settings.timeout,
        retry_count: settings.retry_cnt & 7,
        rnr_retry: settings.rnr_retry & 7,
        min_rnr_timer: settings.min_rnr_timer,
        max_fetches: settings.max_rd_atomic,
    }
}

/// A path as `qedr` reports it. The GID is in the form that the firmware takes: four numbers, of
/// which RoCE v2 on IPv4 has only the last, in the place of the first.
fn reported_path(path: &ib_uverbs_qp_dest, gids: &[GidEntry]) -> ib_uverbs_qp_dest {
    const HOPS_OF_ROUTE: u8 = 64;
    let ib_uverbs_qp_dest { sgid_index, flow_label, traffic_class, .. } = *path;
    let (mut dgid, given) = (path.dgid, Ipv6Addr::from(path.dgid));
    if given.to_ipv4_mapped().is_some()
        && gids.get(usize::from(sgid_index)).is_some_and(|from| from.is_roce_v2)
    {
        dgid = (given.to_bits() << 96).to_be_bytes();
    }
    dgid.chunks_mut(4).for_each(<[u8]>::reverse);
    let hop_limit = if path.is_global != 0 { HOPS_OF_ROUTE } else { 0 };
    ib_uverbs_qp_dest {
        dgid,
        sgid_index,
        flow_label,
        traffic_class,
        hop_limit,
        is_global: 1,
        port_num: PORT,
        ..Default::default()
    }
}

const STATES: [(ibv_qp_state, State); 6] = [
    (IBV_QPS_RESET, State::Reset),
    (IBV_QPS_INIT, State::Init),
    (IBV_QPS_RTR, State::ReadyToReceive),
    (IBV_QPS_RTS, State::ReadyToSend),
    (IBV_QPS_SQD, State::Draining { notify: false }),
    (IBV_QPS_ERR, State::Error),
];

impl Caller<'_> {
    pub(super) fn modify_qp(&mut self, request: ib_uverbs_modify_qp) -> Result<()> {
        let (id, is_iwarp, mut mask) =
            (self.qp(request.qp_handle)?, self.device().iwarp, request.attr_mask);
        require(mask < 2 * IBV_QP_DEST_QPN, Errno::EOPNOTSUPP)?;
        let gids = self.gid_table();
        if mask & IBV_QP_AV != 0 && !is_iwarp {
            peer(&request.dest, &gids)?;
        }
        let qp = &mut self.driver().qps[id];
        let from = u32::from(qp.settings.qp_state);
        // On iWARP, `qed` ignores a move from RTS to any earlier state.
        if is_iwarp && from == IBV_QPS_RTS && u32::from(request.qp_state) < IBV_QPS_RTS {
            mask &= !IBV_QP_STATE;
        }
        let to = if mask & IBV_QP_STATE != 0 { request.qp_state.into() } else { from };
        let (_, mut state) = *STATES.iter().find(|(code, _)| *code == to).ok_or(Errno::EINVAL)?;
        if !is_iwarp {
            mask = check_transition(qp.qp_type, from, to, mask)?;
        }
        check_values(&request, mask, is_iwarp)?;
        // The driver has noted these two by the time of its last check.
        apply(&mut qp.settings, &request, mask & IBV_QP_TIMEOUT);
        if mask & IBV_QP_AV != 0 {
            qp.settings.dest.sgid_index = request.dest.sgid_index;
        }
        check_fetches(&request, mask, is_iwarp)?;
        apply(&mut qp.settings, &request, mask);
        if let State::Draining { notify } = &mut state {
            // The driver does not look at the attribute's value.
            *notify = mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0;
        }

        let (attributes, index) = (attributes(&qp.settings, &gids), self.nic_index());
        if is_iwarp {
            let icid = self.driver().qps.icid(id).ok_or(Errno::EINVAL)?;
            iwarp::change_state(self.machine, QpAddress { nic: index, icid }, state);
        } else {
            self.move_qp(id, state, attributes);
        }
        Ok(())
    }

    pub(super) fn query_qp(&mut self, handle: u32) -> Result<Settings> {
        const REMOTE: u32 =
            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        let (id, gids, max_inline_data) = (self.qp(handle)?, self.gid_table(), self.max_inline());
        require(self.driver().qps.can_be_queried(id), Errno::EINVAL)?;
        let has_failed = self.with_qp(id, |nic, icid| nic.qp_state(icid)) == Some(State::Error);
        let settings = &self.driver().qps[id].settings;
        let state = if has_failed { IBV_QPS_ERR as u8 } else { settings.qp_state };
        Ok(Settings {
            qp_state: state,
            cur_qp_state: state,
            sq_draining: (u32::from(state) == IBV_QPS_SQD).into(),
            dest: reported_path(&settings.dest, &gids),
            path_mtu: settings.path_mtu.max(IBV_MTU_256 as u8),
            qp_access_flags: settings.qp_access_flags & REMOTE | IBV_ACCESS_LOCAL_WRITE,
            // The driver leaves its field at 0, which in the kernel means "all".
            sq_sig_all: 1,
            port_num: PORT,
            max_inline_data,
            driver_data: Default::default(),
            ..*settings
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transition_takes_exactly_its_attributes() {
        let to_rtr = |qp_type, mask| check_transition(qp_type, IBV_QPS_INIT, IBV_QPS_RTR, mask);
        let path = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        assert_eq!(to_rtr(IB_UVERBS_QPT_RC, path | RESPONDING), Ok(path | RESPONDING));
        assert_eq!(to_rtr(IB_UVERBS_QPT_RC, path), Err(Errno::EINVAL));
        assert_eq!(to_rtr(IB_UVERBS_QPT_RC, path | RESPONDING | IBV_QP_SQ_PSN), Err(Errno::EINVAL));
        assert_eq!(to_rtr(IB_UVERBS_QPT_XRC_INI, path), Ok(path));
        assert_eq!(to_rtr(IB_UVERBS_QPT_XRC_INI, path | RESPONDING), Ok(path));
    }

    #[test]
    fn there_is_no_path_to_an_address_outside_this_host() {
        let to = |address: Ipv4Addr| {
            let dgid = address.to_ipv6_mapped().octets();
            let path =
                ib_uverbs_qp_dest { dgid, is_global: 1, port_num: PORT, ..Default::default() };
            peer(&path, &sysfs::gid_table(Ipv4Addr::LOCALHOST, &Default::default()))
        };
        assert_eq!(to(Ipv4Addr::new(127, 1, 2, 3)), Ok(Ipv4Addr::new(127, 1, 2, 3)));
        assert_eq!(to(Ipv4Addr::new(192, 0, 2, 1)), Err(Errno::ETIMEDOUT));
    }
}
