//! How `qedr-rs run` sets up the emulator: a private directory, named by one variable.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

#[cfg(feature = "clap")]
use crate::spelling::AnySpelling;

/// The variable that names the run's directory.
pub const DIRECTORY_VARIABLE: &str = "QEDR_EMU_DIR";
/// In the directory: a [`Config`] as JSON.
pub const CONFIG_FILE: &str = "config.json";
/// In the directory: [`Quirks`] as JSON. There are none without it.
pub const QUIRKS_FILE: &str = "quirks.json";
/// In the directory: each process's tally, in host byte order.
pub const TALLY_DIRECTORY: &str = "tallies";
/// In the directory, with a NIC's index after it: the QP numbers that no process will free.
pub const LEAKS_FILE: &str = "leaks";
/// In the directory: where [`PROVIDER_LINK`] is, which a process may write after it has dropped root.
pub const SERVED_DIRECTORY: &str = "served";
/// In the directory: a link to the library that first served a device.
pub const PROVIDER_LINK: &str = "served/provider";
/// In the directory: a link to the file of `--record`.
pub const RECORD_LINK: &str = "record";
/// In the directory: a link to the file of `--pcap`, which already has its header.
pub const PCAP_LINK: &str = "pcap";
/// With this after either link's name: the file for a process that may not open the link's target.
pub const SPOOL_EXTENSION: &str = "spool";
/// In the directory: a link to the provider that must serve the devices, or must not.
pub const OUR_PROVIDER_LINK: &str = "libqedr_rs.so";

/// RoCE v2's UDP port.
pub const ROCE_PORT: u16 = 4791;
pub const MAX_NICS: u8 = 16;
pub const FIRMWARE: [u8; 4] = [8, 59, 1, 0];
/// The PCI ids of a QL41000.
pub const PCI_VENDOR: u32 = 0x1077;
pub const PCI_DEVICE: u32 = 0x8070;
/// No chip has this revision, so a pass of the self-test on the model never counts for a card.
pub const CHIP_REVISION: u32 = 0xeeee;
/// The major and minor number of every emulated device node. They are `/dev/null`'s, which stands
/// behind the descriptors, so that a duplicate of one still looks like its device.
pub const DEVICE_NUMBER: (u32, u32) = (1, 3);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// The address of `qedr0`, `qedr1` and so on.
    pub addresses: Vec<Ipv4Addr>,
    /// Whether the system's provider is to serve the devices, rather than ours.
    pub stock: bool,
    pub record: bool,
    pub pcap: bool,
    pub trace: bool,
    pub device: Device,
    pub faults: Faults,
}

/// What kind of NIC and kernel to present.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", group(requires = "emulate"))]
pub struct Device {
    /// Present iWARP devices instead of RoCE ones
    #[cfg_attr(feature = "clap", arg(long))]
    pub iwarp: bool,

    /// Behave like an older, more limited or different kernel (comma-separated)
    #[cfg_attr(feature = "clap", arg(long, value_name = "LIMIT", value_delimiter = ','))]
    #[cfg_attr(feature = "clap", arg(value_parser = AnySpelling::<KernelLimit>::default()))]
    pub kernel: Vec<KernelLimit>,

    /// DPM windows in each context [default: one for each CPU]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    #[cfg_attr(feature = "clap", arg(value_parser = clap::value_parser!(u16).range(1..=1024)))]
    pub dpm_windows: Option<u16>,

    /// Write one CQE for all the sends that finish together
    #[cfg_attr(feature = "clap", arg(long))]
    pub coalesce_cqes: bool,

    /// For benchmarks: doorbells are plain memory, nothing executes, and the program writes CQEs
    #[cfg_attr(feature = "clap", arg(long))]
    pub inert: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum KernelLimit {
    /// Commands by write() alone, with no ioctl
    WriteOnly,
    /// No doorbell recovery records
    NoRecovery,
    /// DPM size limits are not reported
    NoDpmSizes,
    /// Old firmware, where an EDPM asks for an ACK only if it is signalled
    NoEdpmMode,
    /// DPM is off
    NoDpm,
    /// The PCIe path has no atomics
    NoAtomics,
    /// A QP keeps its number until it is destroyed, as with Marvell's driver
    KeepsQpNumbers,
    /// The number of a QP that has been connected is free only 5 ms later, when the firmware reports
    LateQpNumbers,
    /// The port has no GID
    NoGids,
    /// No XRC, as before Linux 5.10
    NoXrc,
}

/// What the NIC does where no source says, and this provider has had to infer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", group(requires = "emulate"))]
#[non_exhaustive]
pub struct Quirks {
    /// Present a NIC on which one of this provider's inferences is false (comma-separated)
    #[cfg_attr(feature = "clap", arg(long, value_delimiter = ','))]
    #[cfg_attr(feature = "clap", arg(value_parser = AnySpelling::<Quirk>::default()))]
    pub quirk: Vec<Quirk>,

    /// Raise an event whenever a CQ is armed over an unpolled CQE, even one that has had its event
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(default)]
    pub level_arming: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Quirk {
    /// Only DPM window 0 is decoded, and bursts elsewhere are lost
    OneWindow,
    /// An RQ doorbell announces one receive, whatever its count
    RqDoorbellPerReceive,
    /// A CQ overflows up to 192 entries early, by the consumer count of its last doorbell
    EagerCqOverflow,
    /// An armed CQ fires only for the entry that follows the count of its last doorbell
    ExactCqArming,
    /// A QP that is its own peer is not flushed
    NoSelfFlush,
}

/// Faults to inject. Counts and random choices are each process's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", group(requires = "emulate"))]
pub struct Faults {
    /// Seed for the random faults
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", default_value_t))]
    pub seed: u64,

    /// Chance, from 0 to 1, that a doorbell overflows the NIC, which then drops them all until the
    /// kernel replays the recovery records
    #[cfg_attr(feature = "clap", arg(long, value_name = "P", value_parser = chance))]
    pub drop_doorbells: Option<f64>,

    /// Chance that a DPM burst is aborted, so that the NIC reads the ring instead
    #[cfg_attr(feature = "clap", arg(long, value_name = "P", value_parser = chance))]
    pub abort_dpm: Option<f64>,

    /// Switch DPM off after N bursts, without telling the provider
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    pub dpm_off_after: Option<u64>,

    /// Chance that a packet is lost
    #[cfg_attr(feature = "clap", arg(long, value_name = "P", value_parser = chance))]
    pub lose_packets: Option<f64>,

    /// Chance that a packet is overtaken by the next one
    #[cfg_attr(feature = "clap", arg(long, value_name = "P", value_parser = chance))]
    pub reorder_packets: Option<f64>,

    /// The last NIC falls silent after it has received N packets
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    pub die_after: Option<u64>,

    /// Fail the Nth kernel command, from 1, with ENOMEM
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    pub fail_command: Option<std::num::NonZeroU64>,

    /// Fail the Nth mmap of a device, from 1, with ENOMEM
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    pub fail_mmap: Option<std::num::NonZeroU64>,
}

#[cfg(feature = "clap")]
fn chance(text: &str) -> Result<f64, &'static str> {
    let chance = text.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or("expected a number from 0 to 1, such as 0.01")
}

impl Device {
    pub fn has(&self, limit: KernelLimit) -> bool {
        self.kernel.contains(&limit)
    }

    /// Entries in the port's GID table.
    pub fn gid_table_length(&self) -> u32 {
        if self.iwarp { 1 } else { 128 }
    }
}

impl Quirks {
    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirk.contains(&quirk)
    }
}

/// The abstract name of the datagram socket that a run holds while it owns `address`.
pub fn claim_name(address: Ipv4Addr) -> String {
    format!("qedr-emu/{address}")
}

/// The GID of the NIC at `address`.
pub fn gid(address: Ipv4Addr) -> [u8; 16] {
    address.to_ipv6_mapped().octets()
}

/// The locally administered Ethernet address of the NIC at `address`.
pub fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [2, 0, a, b, c, d]
}

/// The node GUID of the NIC at `address`, in network order: its MAC as an EUI-64.
pub fn node_guid(address: Ipv4Addr) -> [u8; 8] {
    let [a, b, c, d, e, f] = mac(address);
    [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}
