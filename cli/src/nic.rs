//! The FastLinQ devices of this machine, as this process's libibverbs sees them.

pub mod health;

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Result, bail, ensure};
use qedr_client::{Context, sys};
use rdma_core_sys::kernel;
use serde::{Deserialize, Serialize};

use crate::passes::{self, Reason, Shortcuts};
use crate::provider::Provider;
use crate::{output, settings};

const PCI_VENDOR: u16 = 0x1077;
const PCI_DEVICES: [u16; 12] = [
    0x1629, 0x1634, 0x1636, 0x1644, 0x1654, 0x1656, 0x1664, 0x1666, 0x8070, 0x8090, 0x8170, 0x8190,
];

/// What is unknown because the device cannot be opened is `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    pub name: String,
    pub pci_id: String,
    /// Tells one maker's card from another's with the same chip.
    pub pci_subsystem_id: Option<String>,
    pub protocol: Protocol,
    pub firmware: Option<String>,
    /// The library that serves it, with links resolved.
    pub provider: Option<PathBuf>,
    pub port_active: Option<bool>,
    /// The best RoCE v2 entry of the GID table.
    pub gid_index: Option<u8>,
    /// The entries in use, on RoCE.
    pub gids: Vec<Gid>,
    pub atomics: Option<bool>,
    /// Whether the kernel has DPM on, even if it names no kind that this protocol can use.
    pub dpm: Option<bool>,
    pub edpm: Option<bool>,
    pub ldpm: Option<bool>,
    pub dpm_windows: Option<u16>,
    /// The name under which a pass of the self-test is recorded for it.
    pub card: Option<String>,
    /// What our provider does with the surveying process's settings, even if stock serves it.
    pub shortcuts: Option<Shortcuts>,
    /// Why it cannot be used.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Roce,
    Iwarp,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub kind: GidKind,
}

/// From the likeliest to be routed to the least. All but the last are RoCE v2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum GidKind {
    #[strum(to_string = "IPv4")]
    Ipv4,
    #[strum(to_string = "IPv6")]
    Ipv6,
    /// Linux makes one from the MAC, for a port with no address too.
    #[strum(to_string = "link-local")]
    LinkLocal,
    #[strum(to_string = "RoCE v1")]
    RoceV1,
}

impl Gid {
    fn at(context: &Context, index: u8) -> Option<Self> {
        let is_v2 = context.gid_type(index).ok()? == sys::IBV_GID_TYPE_ROCE_V2;
        let kind = match Ipv6Addr::from(context.gid(index).ok()?) {
            Ipv6Addr::UNSPECIFIED => return None,
            _ if !is_v2 => GidKind::RoceV1,
            address if address.to_ipv4_mapped().is_some() => GidKind::Ipv4,
            address if address.is_unicast_link_local() => GidKind::LinkLocal,
            _ => GidKind::Ipv6,
        };
        Some(Self { index, kind })
    }
}

/// Whether the NICs that this process sees are models, in the emulator or in the guest.
pub fn is_emulated() -> bool {
    qedr_emu_api::is_emulated() || is_in_guest()
}

pub fn is_in_guest() -> bool {
    env::var_os(settings::IN_GUEST).is_some()
}

fn sysfs() -> PathBuf {
    env::var_os(qedr_emu_api::sysfs::VARIABLE).unwrap_or_else(|| "/sys".into()).into()
}

/// The names and paths in a directory of sysfs, sorted.
fn entries(directory: &str) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(sysfs().join(directory)).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    entries.sort();
    entries
}

fn attribute(directory: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(name)).ok()?.trim().into())
}

fn fastlinq_id(pci_function: &Path) -> Option<String> {
    let alias = attribute(pci_function, "modalias")?;
    let matches = |id: &u16| alias.starts_with(&format!("pci:v{PCI_VENDOR:08X}d{id:08X}"));
    PCI_DEVICES.into_iter().find(matches).map(|id| format!("{PCI_VENDOR:04x}:{id:04x}"))
}

fn subsystem_id(pci_function: &Path) -> Option<String> {
    // As in pci:v00001077d00008070sv00001077sd00000001bc02sc00i00.
    let alias = attribute(pci_function, "modalias")?.to_lowercase();
    let id = |tag| alias.split_once(tag)?.1.get(4..8);
    Some(format!("{}:{}", id("sv")?, id("sd")?))
}

/// The PCI addresses of FastLinQ functions, whether or not they have an RDMA device.
pub fn pci_functions() -> Vec<String> {
    let all = entries("bus/pci/devices").into_iter();
    all.filter_map(|(address, path)| fastlinq_id(&path).map(|_| address)).collect()
}

pub fn exists() -> bool {
    entries("class/infiniband").iter().any(|(_, path)| fastlinq_id(&path.join("device")).is_some())
}

pub fn ensure_any() -> Result<()> {
    ensure!(
        exists(),
        "there is no FastLinQ RDMA device here; add --emulate, or see `qedr-rs doctor`"
    );
    Ok(())
}

/// Says one line if any of `nics` gets stock's doorbells only because it has not been tested.
pub fn remark_on_missing_pass(nics: &[Nic]) {
    if let Some(names) = without_pass(nics) {
        output::complain(format_args!(
            "qedr-rs: no pass of the self-test is recorded for {names}, so the shortcuts are off; \
             {HOW_TO_PASS}"
        ));
    }
}

pub const HOW_TO_PASS: &str =
    "run `sudo qedr-rs enable`, or set QEDR_RS_DOORBELLS=fast once `qedr-rs selftest` has passed";

/// The names of those that lack the shortcuts for want of a pass, with commas between them.
pub fn without_pass(nics: &[Nic]) -> Option<String> {
    let lacks_pass = |nic: &&Nic| nic.shortcuts.is_some_and(|it| it.reason == Reason::NoPass);
    let names: Vec<_> = nics.iter().filter(lacks_pass).map(|nic| nic.name.as_str()).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

pub fn survey() -> Vec<Nic> {
    let describe = |(name, path): (String, PathBuf)| {
        let mut nic = Nic { pci_id: fastlinq_id(&path.join("device"))?, ..Nic::at(name, &path) };
        nic.error = nic.ask_kernel().and_then(|()| nic.ask_provider()).err().map(|e| e.to_string());
        Some(nic)
    };
    entries("class/infiniband").into_iter().filter_map(describe).collect()
}

/// What any RDMA device can tell, if there is one of this name.
pub fn of_another_vendor(name: &str) -> Option<Nic> {
    let (name, path) = entries("class/infiniband").into_iter().find(|entry| entry.0 == name)?;
    let mut nic = Nic::at(name, &path);
    nic.error = nic.ask_provider().err().map(|error| error.to_string());
    Some(nic)
}

impl Nic {
    fn at(name: String, path: &Path) -> Self {
        let is_iwarp = attribute(path, "node_type").is_some_and(|kind| kind.ends_with("RNIC"));
        Self {
            name,
            pci_subsystem_id: subsystem_id(&path.join("device")),
            protocol: if is_iwarp { Protocol::Iwarp } else { Protocol::Roce },
            firmware: attribute(path, "fw_ver"),
            ..Self::default()
        }
    }

    pub fn firmware_version(&self) -> Option<[u32; 4]> {
        let parts = self.firmware.as_deref()?.split('.').map(|part| part.trim().parse().ok());
        parts.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// Whether it has a GID that programs can reach by IP address.
    pub fn has_routable_gid(&self) -> bool {
        self.gids.iter().any(|gid| matches!(gid.kind, GidKind::Ipv4 | GidKind::Ipv6))
    }

    pub fn ensure_served_by(&self, wanted: Provider) -> Result<()> {
        let name = &self.name;
        match (&self.error, &self.provider) {
            (None, Some(library)) if Provider::of(library) == wanted => Ok(()),
            (None, Some(library)) => bail!("{} serves {name}, not {wanted}", library.display()),
            (error, _) => bail!("cannot use {name}: {}", error.as_deref().unwrap_or_default()),
        }
    }

    /// No verb tells what DPM the kernel offers, so this asks for a context as a provider would.
    #[allow(unsafe_code)]
    fn ask_kernel(&mut self) -> io::Result<()> {
        #[repr(C)]
        #[derive(Default)]
        struct Response {
            async_fd: i32,
            completion_vectors: u32,
            qedr: kernel::qedr_alloc_ucontext_resp,
        }
        const COMMAND_BYTES: u16 = 24;

        let mut response = Response::default();
        let command = [
            &kernel::IB_USER_VERBS_CMD_GET_CONTEXT.to_ne_bytes()[..],
            &(COMMAND_BYTES / 4).to_ne_bytes(),
            &(size_of::<Response>() as u16 / 4).to_ne_bytes(),
            &((&raw mut response).expose_provenance() as u64).to_ne_bytes(),
            &kernel::QEDR_SUPPORT_DPM_SIZES.to_ne_bytes(),
            &[0; 4],
        ];
        let node = self.node()?;
        let ask =
            || File::options().read(true).write(true).open(&node)?.write_all(&command.concat());
        ask().map_err(|error| io::Error::other(format!("{}: {error}", node.display())))?;
        // SAFETY: the command succeeded, so the kernel has just opened this descriptor for us.
        drop(unsafe { OwnedFd::from_raw_fd(response.async_fd) });

        // Old kernels answer `dpm_enabled`, 0 or 1, where the flags are now.
        // Providers take that 1 for EDPM alone.
        let offers = |kinds| Some(u32::from(response.qedr.dpm_flags) & kinds != 0);
        self.dpm = offers(!kernel::QEDR_DPM_SIZES_SET);
        (self.edpm, self.ldpm) = match self.protocol {
            Protocol::Roce => (
                offers(kernel::QEDR_DPM_TYPE_ROCE_ENHANCED),
                offers(kernel::QEDR_DPM_TYPE_ROCE_LEGACY),
            ),
            Protocol::Iwarp => (Some(false), offers(kernel::QEDR_DPM_TYPE_IWARP_LEGACY)),
        };
        let has_windows = response.qedr.wids_enabled != 0;
        self.dpm_windows = Some(if has_windows { response.qedr.wid_count } else { 1 });
        Ok(())
    }

    pub fn node(&self) -> io::Result<PathBuf> {
        let mut all = entries("class/infiniband_verbs").into_iter();
        let (node, _) = all
            .find(|(_, path)| attribute(path, "ibdev").as_ref() == Some(&self.name))
            .ok_or_else(|| io::Error::other("it has no uverbs node"))?;
        Ok(Path::new("/dev/infiniband").join(node))
    }

    fn ask_provider(&mut self) -> io::Result<()> {
        if !qedr_client::device_names()?.contains(&self.name) {
            return Err(io::Error::other("no provider serves it"));
        }
        let context = Context::open(&self.name)?;
        let (device, port) = (context.query_device()?, context.query_port()?);
        self.provider = Some(context.provider()?);
        self.port_active = Some(port.state == sys::IBV_PORT_ACTIVE);
        self.atomics = Some(device.atomic_cap != sys::IBV_ATOMIC_NONE);
        // Another vendor's device has no `pci_id`.
        self.card = (!self.pci_id.is_empty()).then(|| passes::card_name(&device));
        let is_iwarp = self.protocol == Protocol::Iwarp;
        self.shortcuts = self.card.as_deref().map(|card| Shortcuts::of(card, is_iwarp));
        if self.protocol == Protocol::Roce {
            let indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
            self.gids = indexes.filter_map(|index| Gid::at(&context, index)).collect();
            let v2 = self.gids.iter().filter(|gid| gid.kind != GidKind::RoceV1);
            self.gid_index = v2.min_by_key(|gid| gid.kind).map(|gid| gid.index);
        }
        Ok(())
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let protocol = if self.protocol == Protocol::Roce { "RoCE" } else { "iWARP" };
        let firmware = self.firmware.as_deref().unwrap_or("unknown");
        let card = self.pci_subsystem_id.as_ref().map(|id| format!(" ({id})")).unwrap_or_default();
        write!(out, "{}, PCI {}{card}, {protocol}, firmware {firmware}", self.name, self.pci_id)
    }
}
