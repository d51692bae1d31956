//! The settings with which MPI, UCX and libfabric use these NICs.
//!
//! A setting may turn a failure into a success, or choose the NIC. It must never change the result
//! of a program that works without it, hang it or abort it. Each is read by one library only.

pub mod choices;
mod formats;
pub mod installation;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use qedr_emu_api::sysfs;

use self::choices::{Choice, Choices};
use crate::nic::{self, Nic, Protocol};
use crate::process::executable::Executable;
use crate::provider::Provider;

/// Makes MPICH treat every rank as if it were on a host of its own. It knows each of these names.
pub const NO_LOCAL: [&str; 6] = [
    "MPIR_CVAR_NOLOCAL",
    "MPIR_CVAR_NO_LOCAL",
    "MPICH_NOLOCAL",
    "MPICH_NO_LOCAL",
    "MPIR_PARAM_NOLOCAL",
    "MPIR_PARAM_NO_LOCAL",
];
const NETMOD: [&str; 3] = ["MPIR_CVAR_CH4_NETMOD", "MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"];
const UCX_DEVICES: &str = "UCX_NET_DEVICES";

/// What the settings depend on.
#[derive(Default)]
pub struct Host {
    kind: Kind,
    /// The GID index for each RoCE port that is up, if UCX is to be told it.
    gid_indexes: Vec<Option<u8>>,
    /// The RDMA devices that are not FastLinQs.
    other_devices: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Cards,
    Emulator,
    Guest,
}

pub struct Setting {
    pub name: &'static str,
    pub value: String,
    pub reason: &'static str,
    /// Variables by which a user makes the same choice.
    rivals: &'static [&'static str],
}

impl Host {
    /// A program there sees no other NIC, and every port has the same GID table.
    pub fn emulated(iwarp: bool) -> Self {
        let gid_indexes = if iwarp { Vec::new() } else { vec![Some(0)] };
        Self { kind: Kind::Emulator, gid_indexes, other_devices: Vec::new() }
    }

    /// Where this process runs, which may be in the guest of `--vm`.
    pub fn here(nics: &[Nic]) -> Self {
        if nic::is_in_guest() { Self::guest(nics) } else { Self::cards(nics) }
    }

    pub fn guest(nics: &[Nic]) -> Self {
        let mut host = Self { kind: Kind::Guest, ..Self::cards(nics) };
        // The index would be wrong for Soft-RoCE, and only on stock can UCX not find its own.
        if nics.iter().all(|nic| nic.ensure_served_by(Provider::Ours).is_ok()) {
            host.gid_indexes.fill(None);
        }
        host
    }

    /// This machine, whose FastLinQs are `nics`.
    pub fn cards(nics: &[Nic]) -> Self {
        let root = PathBuf::from(env::var_os(sysfs::VARIABLE).unwrap_or_else(|| "/sys".into()));
        let devices = fs::read_dir(root.join("class/infiniband")).into_iter().flatten().flatten();
        let names = devices.map(|device| device.file_name().to_string_lossy().into_owned());
        let mut other_devices: Vec<_> =
            names.filter(|name| nics.iter().all(|nic| nic.name != *name)).collect();
        other_devices.sort();
        let is_up = |nic: &&Nic| nic.protocol == Protocol::Roce && nic.port_active == Some(true);
        let gid_indexes = nics.iter().filter(is_up).map(|nic| nic.gid_index).collect();
        Self { kind: Kind::Cards, gid_indexes, other_devices }
    }

    /// The devices for whose sake the choice of transports is left alone. The guest's Soft-RoCE is
    /// only a peer for tests, so it counts if the user asks for it.
    pub fn devices_to_spare(&self, choices: &Choices) -> &[String] {
        let asked = choices.of(&[UCX_DEVICES]).map_or("", |choice| &choice.value);
        let is_asked_for = self.other_devices.iter().any(|device| asked.contains(device));
        if self.kind != Kind::Guest || is_asked_for { &self.other_devices } else { &[] }
    }

    /// Includes those that the user has overruled.
    pub fn settings(&self, choices: &Choices) -> Vec<Setting> {
        let is_alone = self.devices_to_spare(choices).is_empty();
        let mut settings = self.for_ucx(is_alone);
        if is_alone {
            settings.push(mpich_on_verbs());
        }
        if self.kind != Kind::Cards {
            settings.extend(mpich_without_shared_memory(choices));
        }
        if self.kind == Kind::Emulator {
            settings.extend(without_memory_hooks());
        }
        settings
    }

    fn for_ucx(&self, is_alone: bool) -> Vec<Setting> {
        let [first, rest @ ..] = &self.gid_indexes[..] else { return Vec::new() };
        let mut settings = vec![
            Setting::new("UCX_RC_VERBS_TX_MIN_SGE", 4, "UCX asks for 5 SGEs, and the NIC has 4.")
                .unless(&["UCX_RC_TX_MIN_SGE", "UCX_IB_TX_MIN_SGE", "UCX_TX_MIN_SGE"]),
        ];
        // The warning stays for a user who has variables of their own, and may have mistyped one.
        if !env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_")) {
            let reason = "Not every release of UCX reads all of these.";
            settings.push(Setting::new("UCX_WARN_UNUSED_ENV_VARS", "n", reason));
        }
        // The rest would hold for every device.
        if !is_alone {
            return settings;
        }
        // UCX 1.14 and older cannot connect rc_verbs by TCP. They ignore `:aux`, and so drop it.
        let no_ud = "^ud,ud_verbs:aux,rc_verbs:aux";
        settings.push(match self.kind {
            Kind::Cards => {
                Setting::new("UCX_TLS", no_ud, "There is no UD, so UCX connects its QPs by TCP.")
            }
            Kind::Emulator | Kind::Guest => Setting::new(
                "UCX_TLS",
                qedr_emu_api::UCX_TLS,
                "There is no UD, so UCX connects its QPs by TCP. Shared memory would skip the NIC.",
            ),
        });
        if self.kind == Kind::Guest {
            let reason = "UCX might choose Soft-RoCE.";
            settings.push(Setting::new(UCX_DEVICES, "qedr0:1,qedr1:1,lo", reason));
        }
        // Where ports differ, UCX finds each one's by trying address handles.
        if let Some(index) = first.filter(|_| rest.iter().all(|other| other == first)) {
            let reason = "The RoCE v2 GID that is likeliest to be routed.";
            settings
                .push(Setting::new("UCX_IB_GID_INDEX", index, reason).unless(&["UCX_GID_INDEX"]));
        }
        settings
    }
}

fn mpich_on_verbs() -> Setting {
    Setting::new(
        "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS",
        0,
        "MPICH would prefer libfabric's sockets to its verbs, for their ordered atomics.",
    )
    .unless(&[
        "FI_PROVIDER",
        "MPICH_CH4_OFI_ENABLE_ATOMICS",
        "MPIR_PARAM_CH4_OFI_ENABLE_ATOMICS",
    ])
}

/// Only on libfabric: on UCX, MPICH 5.0 loses a message that comes before its receive from
/// `MPI_ANY_SOURCE`, unless it came by shared memory.
fn mpich_without_shared_memory(choices: &Choices) -> Vec<Setting> {
    let reason = "MPICH's shared memory would skip the NIC.";
    let no_local = Setting::new(NO_LOCAL[0], 1, reason).unless(&NO_LOCAL);
    match choices.of(&NETMOD) {
        Some(netmod) if netmod.value.eq_ignore_ascii_case("ofi") => vec![no_local],
        None if choices.links_mpich_with_libfabric && choices.of(&NO_LOCAL).is_none() => {
            let reason = "Without shared memory, MPICH is safe only on libfabric.";
            vec![Setting::new(NETMOD[0], "ofi", reason), no_local]
        }
        _ => Vec::new(),
    }
}

fn without_memory_hooks() -> [Setting; 3] {
    [
        Setting::new(
            "UCX_MEM_MMAP_HOOK_MODE",
            "none",
            "UCX's memory hooks go around the emulator.",
        ),
        Setting::new(
            "FI_MR_CACHE_MONITOR",
            "disabled",
            "libfabric's memory hooks go around the emulator.",
        ),
        Setting::new(
            "OMPI_MCA_memory",
            "^patcher",
            "Open MPI's memory hooks go around the emulator.",
        ),
    ]
}

impl Setting {
    fn new(name: &'static str, value: impl ToString, reason: &'static str) -> Self {
        Self { name, value: value.to_string(), reason, rivals: &[] }
    }

    fn unless(self, rivals: &'static [&'static str]) -> Self {
        Self { rivals, ..self }
    }

    /// What the user or the administrator has put in the place of this setting, if anything.
    pub fn overruled_by<'a>(&self, choices: &'a Choices) -> Option<&'a Choice> {
        choices.of(&[self.name]).or_else(|| choices.of(self.rivals))
    }
}

/// Gives `command`, which names `executables`, the settings about which nobody has said anything.
pub fn apply(command: &mut Command, host: &Host, executables: &[Executable]) {
    let choices = Choices::read(&Vec::from_iter(command.get_args()), executables);
    let mut settings = host.settings(&choices);
    settings.retain(|setting| setting.overruled_by(&choices).is_none());
    command.envs(settings.into_iter().map(|setting| (setting.name, setting.value)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gid_index_is_given_only_if_it_suits_every_port() {
        for (gid_indexes, expected) in [
            (vec![Some(3)], Some("3")),
            (vec![Some(3), Some(3)], Some("3")),
            (vec![Some(3), Some(1)], None),
            (vec![Some(3), None], None),
            (vec![None], None),
            (vec![], None),
        ] {
            let settings = Host { gid_indexes, ..Host::default() }.settings(&Choices::default());
            let index = settings.iter().find(|setting| setting.name == "UCX_IB_GID_INDEX");
            assert_eq!(index.map(|setting| setting.value.as_str()), expected);
        }
    }
}
