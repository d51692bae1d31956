//! The part of `/sys` that describes the emulated devices, and the GID table that it shows.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::{self, Config, DEVICE_NUMBER, Device, KernelLimit, PCI_DEVICE, PCI_VENDOR};

/// The variable that points libibverbs at the tree.
pub const VARIABLE: &str = "SYSFS_PATH";

/// The network interface of every GID: the one that the packets really cross.
pub const INTERFACE: &str = "lo";

/// A file that opens, and gives EINVAL when it is read, as the attributes of an empty GID do.
const UNREADABLE: &str = "/proc/self/ns/mnt";

const LINK_LOCAL_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    pub gid: Ipv6Addr,
    /// Otherwise it is RoCE v1, or the one entry of an iWARP port.
    pub is_roce_v2: bool,
}

/// The entries in use in the GID table of the NIC at `address`, from index 0.
///
/// Entries 1 to 3 are a card's. Entry 0, which on a card is RoCE v1, repeats entry 3.
pub fn gid_table(address: Ipv4Addr, device: &Device) -> Vec<GidEntry> {
    let (ipv4, link_local) = (address.to_ipv6_mapped(), link_local_gid(address));
    let entries: &[_] = match device.iwarp {
        _ if device.has(KernelLimit::NoGids) => &[],
        true => &[(ipv4, false)],
        false => &[(ipv4, true), (link_local, true), (ipv4, false), (ipv4, true)],
    };
    entries.iter().map(|&(gid, is_roce_v2)| GidEntry { gid, is_roce_v2 }).collect()
}

/// The address of the NIC that would have `gid` in its table.
pub fn owner_of(gid: Ipv6Addr) -> Option<Ipv4Addr> {
    let [.., a, _, _, b, c, d] = gid.octets();
    let in_guid = Ipv4Addr::new(a, b, c, d);
    gid.to_ipv4_mapped().or((link_local_gid(in_guid) == gid).then_some(in_guid))
}

fn link_local_gid(address: Ipv4Addr) -> Ipv6Addr {
    let [prefix, guid] = [LINK_LOCAL_PREFIX, config::node_guid(address)].map(u64::from_be_bytes);
    Ipv6Addr::from_bits(u128::from(prefix) << 64 | u128::from(guid))
}

/// Where the tree is in a run's directory.
pub fn root(directory: &Path) -> PathBuf {
    directory.join("sys")
}

/// Writes the tree into a run's directory.
pub fn write(directory: &Path, config: &Config) -> io::Result<()> {
    let classes = root(directory).join("class");
    put(&classes, "infiniband_verbs/abi_version", "6")?;
    put(&classes, "misc/rdma_cm/abi_version", "4")?;
    for (index, &address) in config.addresses.iter().enumerate() {
        let name = format!("qedr{index}");
        let node = classes.join(format!("infiniband_verbs/uverbs{index}"));
        put(&node, "ibdev", &name)?;
        put(&node, "abi_version", "8")?;
        put(&node, "dev", &format!("{}:{}", DEVICE_NUMBER.0, DEVICE_NUMBER.1))?;
        write_device(&classes.join("infiniband").join(name), address, config)?;
    }
    Ok(())
}

fn write_device(device: &Path, address: Ipv4Addr, config: &Config) -> io::Result<()> {
    let iwarp = config.device.iwarp;
    let guid = hex_groups(&config::node_guid(address));
    let alias = format!("pci:v{PCI_VENDOR:08X}d{PCI_DEVICE:08X}sv00001077sd00000001bc02sc00i00");
    let protocol = if iwarp { "iWARP" } else { "RoCE" };
    for (name, line) in [
        ("node_type", if iwarp { "4: RNIC" } else { "1: CA" }),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("node_desc", "QLogic 579xx RoCE HCA"),
        ("fw_ver", &config::FIRMWARE.map(|part| part.to_string()).join(".")),
        ("hca_type", &format!("FastLinQ QL{PCI_DEVICE:x} {protocol}")),
        ("hw_rev", &format!("{:#x}", config::CHIP_REVISION)),
        ("device/vendor", &format!("{PCI_VENDOR:#06x}")),
        ("device/device", &format!("{PCI_DEVICE:#06x}")),
        ("device/modalias", &alias),
        ("device/numa_node", "-1"),
    ] {
        put(device, name, line)?;
    }
    write_port(&device.join("ports/1"), address, &config.device)
}

fn write_port(port: &Path, address: Ipv4Addr, device: &Device) -> io::Result<()> {
    for (name, line) in [
        ("state", "4: ACTIVE"),
        ("phys_state", "5: LinkUp"),
        ("link_layer", "Ethernet"),
        ("rate", "25 Gb/sec (1X EDR)"),
        ("cap_mask", "0x00000000"),
        ("lid", "0x0"),
        ("lid_mask_count", "0"),
        ("sm_lid", "0x0"),
        ("sm_sl", "0"),
    ] {
        put(port, name, line)?;
    }
    let table = gid_table(address, device);
    for index in 0..device.gid_table_length() as usize {
        let gid = table.get(index).map_or(Ipv6Addr::UNSPECIFIED, |entry| entry.gid);
        put(port, &format!("gids/{index}"), &hex_groups(&gid.octets()))?;
    }
    if device.iwarp {
        return Ok(());
    }
    for (index, entry) in table.iter().enumerate() {
        let kind = if entry.is_roce_v2 { "RoCE v2" } else { "IB/RoCE v1" };
        put(port, &format!("gid_attrs/types/{index}"), kind)?;
        put(port, &format!("gid_attrs/ndevs/{index}"), INTERFACE)?;
    }
    for attribute in ["gid_attrs/types", "gid_attrs/ndevs"].map(|name| port.join(name)) {
        fs::create_dir_all(&attribute)?;
        for index in table.len()..device.gid_table_length() as usize {
            symlink(UNREADABLE, attribute.join(index.to_string()))?;
        }
    }
    put(port, "pkeys/0", "0xffff")
}

fn put(directory: &Path, name: &str, line: &str) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, format!("{line}\n"))
}

fn hex_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(hex::encode).collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gid_leads_back_to_its_nic_and_no_other_gid_does() {
        let address = Ipv4Addr::new(127, 1, 2, 3);
        let table = gid_table(address, &Device::default());
        let gids: Vec<_> = table.iter().map(|entry| entry.gid.to_string()).collect();
        let ipv4 = "::ffff:127.1.2.3";
        assert_eq!(gids, [ipv4, "fe80::7fff:fe01:203", ipv4, ipv4]);
        assert!(table.iter().all(|entry| owner_of(entry.gid) == Some(address)));
        for stranger in ["::", "fe80::1", "2001:db8::7fff:fe01:203"] {
            assert_eq!(owner_of(stranger.parse().unwrap()), None);
        }
    }
}
