//! The part of `/sys` in which libibverbs and librdmacm find the emulated devices.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::{self, Config, DEVICE_NUMBER, KernelLimit, PCI_DEVICE, PCI_VENDOR};

/// The variable that points libibverbs at the tree.
pub const VARIABLE: &str = "SYSFS_PATH";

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
    put(device, "node_type", if iwarp { "4: RNIC" } else { "1: CA" })?;
    put(device, "node_guid", &hex_groups(&config::node_guid(address)))?;
    put(device, "fw_ver", &config::FIRMWARE.map(|part| part.to_string()).join("."))?;
    put(device, "device/vendor", &format!("{PCI_VENDOR:#06x}"))?;
    put(device, "device/device", &format!("{PCI_DEVICE:#06x}"))?;
    let alias = format!("pci:v{PCI_VENDOR:08X}d{PCI_DEVICE:08X}sv00001077sd00000001bc02sc00i00");
    put(device, "device/modalias", &alias)?;

    let port = device.join("ports/1");
    put(&port, "gids/0", &hex_groups(&config::gid(address)))?;
    if !iwarp {
        put(&port, "pkeys/0", "0xffff")?;
        put(&port, "gid_attrs/types/0", "RoCE v2")?;
        put(&port, "gid_attrs/ndevs/0", "lo")?;
    }
    // libibverbs reads the empty entries from here only when it cannot ask by ioctl.
    if config.device.has(KernelLimit::WriteOnly) {
        for index in 1..config.device.gid_table_length() {
            put(&port, &format!("gids/{index}"), &hex_groups(&[0; 16]))?;
        }
    }
    Ok(())
}

fn put(directory: &Path, name: &str, line: &str) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, format!("{line}\n"))
}

fn hex_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(hex::encode).collect::<Vec<_>>().join(":")
}
