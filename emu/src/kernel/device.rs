//! The device's limits, and the queries that report them.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use qedr_emu_api::config::{self, KernelLimit, PCI_DEVICE, PCI_VENDOR};
use qedr_emu_api::sysfs::{self, GidEntry};
use qedr_hsi::{MAX_INLINE_IWARP, MAX_INLINE_ROCE, MAX_SGES};
use qedr_nic::MAX_REGIONS;
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::{
    IBV_ATOMIC_GLOB, IBV_ATOMIC_NONE, IBV_LINK_LAYER_ETHERNET, IBV_MTU_4096, IBV_PORT_ACTIVE,
};

use super::caller::{Caller, require};

pub const PORT: u8 = 1;
pub const MAX_WRS: u32 = 32767;
pub const MAX_CQES: u32 = 8_388_480;
pub const MAX_PDS: usize = 65536;
/// Reads and atomics in flight on a QP.
pub const MAX_FETCHES: u8 = 32;
const MAX_SRQS: u32 = 8192;
const MAX_IWARP_QUEUES: usize = 7936;
/// Linux always gives the loopback interface this index.
const LOOPBACK_INTERFACE: u32 = 1;

pub fn cpus() -> u16 {
    static CPUS: LazyLock<i64> =
        LazyLock::new(|| sysconf(SysconfVar::_NPROCESSORS_CONF).ok().flatten().unwrap_or(1));
    (*CPUS).clamp(1, 1024) as u16
}

impl Caller<'_> {
    pub(super) fn address(&self) -> Ipv4Addr {
        self.machine.config.addresses[self.nic_index()]
    }

    pub(super) fn max_qps(&self) -> usize {
        if self.device().iwarp { MAX_IWARP_QUEUES } else { 8192 }
    }

    pub(super) fn max_cqs(&self) -> usize {
        if self.device().iwarp { MAX_IWARP_QUEUES } else { 16384 }
    }

    pub(super) fn max_inline(&self) -> u32 {
        (if self.device().iwarp { MAX_INLINE_IWARP } else { MAX_INLINE_ROCE }) as u32
    }

    pub(super) fn has_atomics(&self) -> bool {
        !self.device().has(KernelLimit::NoAtomics)
    }

    pub(super) fn query_device(&self) -> ib_uverbs_query_device_resp {
        let (is_roce, guid) =
            (!self.device().iwarp, u64::from_ne_bytes(config::node_guid(self.address())));
        let flags = IB_UVERBS_DEVICE_CURR_QP_STATE_MOD
            | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN
            | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS
            | if is_roce { IB_UVERBS_DEVICE_XRC } else { 0 };
        ib_uverbs_query_device_resp {
            fw_ver: u32::from_be_bytes(config::FIRMWARE).into(),
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: 1 << 40,
            page_size_cap: 0xffff_f000,
            vendor_id: PCI_VENDOR,
            vendor_part_id: PCI_DEVICE,
            hw_ver: config::CHIP_REVISION,
            max_qp: self.max_qps() as u32,
            max_qp_wr: MAX_WRS,
            device_cap_flags: flags as u32,
            max_sge: MAX_SGES as u32,
            max_sge_rd: MAX_SGES as u32,
            max_cq: self.max_cqs() as u32,
            max_cqe: MAX_CQES,
            max_mr: MAX_REGIONS as u32,
            max_pd: MAX_PDS as u32,
            max_qp_rd_atom: MAX_FETCHES.into(),
            max_qp_init_rd_atom: MAX_FETCHES.into(),
            atomic_cap: if self.has_atomics() { IBV_ATOMIC_GLOB } else { IBV_ATOMIC_NONE },
            max_ah: self.max_qps() as u32,
            // Linux leaves max_srq_sge at 0.
            max_srq: MAX_SRQS,
            max_srq_wr: MAX_WRS,
            max_pkeys: is_roce.into(),
            local_ca_ack_delay: 15,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }

    /// A 25 Gb/s link with jumbo frames.
    pub(super) fn query_port(&self, port: u64) -> Result<ib_uverbs_query_port_resp> {
        const ONE_LANE: u8 = 1;
        const EDR: u8 = 32;
        const LINK_UP: u8 = 5;
        require(port == u64::from(PORT), Errno::EINVAL)?;
        let is_roce = !self.device().iwarp;
        Ok(ib_uverbs_query_port_resp {
            port_cap_flags: IB_UVERBS_PCF_IP_BASED_GIDS,
            max_msg_sz: 1 << 31,
            gid_tbl_len: self.device().gid_table_length(),
            pkey_tbl_len: is_roce.into(),
            state: IBV_PORT_ACTIVE as u8,
            max_mtu: IBV_MTU_4096 as u8,
            active_mtu: IBV_MTU_4096 as u8,
            max_vl_num: 4,
            active_width: ONE_LANE,
            active_speed: EDR,
            phys_state: LINK_UP,
            link_layer: IBV_LINK_LAYER_ETHERNET as u8,
            flags: if is_roce { IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
            ..Default::default()
        })
    }

    pub(super) fn gid_table(&self) -> Vec<GidEntry> {
        sysfs::gid_table(self.address(), self.device())
    }

    pub(super) fn query_gid(&self, port: u64, index: u64) -> Result<ib_uverbs_gid_entry> {
        require(
            port == u64::from(PORT) && index < self.device().gid_table_length().into(),
            Errno::EINVAL,
        )?;
        let entry = *self.gid_table().get(index as usize).ok_or(Errno::ENODATA)?;
        let gid = u128::from_le_bytes(entry.gid.octets());
        Ok(ib_uverbs_gid_entry {
            gid: [gid as u64, (gid >> 64) as u64],
            gid_index: index as u32,
            port_num: PORT.into(),
            gid_type: match (self.device().iwarp, entry.is_roce_v2) {
                (true, _) => IB_UVERBS_GID_TYPE_IB,
                (false, true) => IB_UVERBS_GID_TYPE_ROCE_V2,
                (false, false) => IB_UVERBS_GID_TYPE_ROCE_V1,
            },
            netdev_ifindex: LOOPBACK_INTERFACE,
        })
    }
}
