//! The settings with which MPI, UCX and libfabric use these NICs.
//!
//! Each is read by one library only, so that any other program runs as it did without them.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use qedr_emu_api::sysfs;

use crate::nic::{Nic, Protocol};

/// What the settings depend on.
#[derive(Default)]
pub struct Host {
    is_emulated: bool,
    /// The GID index for each RoCE port that is up, if it has a usable GID.
    gid_indexes: Vec<Option<u8>>,
    /// The RDMA devices that are not FastLinQs.
    pub other_devices: Vec<String>,
}

pub struct Setting {
    pub name: &'static str,
    pub value: String,
    pub reason: &'static str,
    /// Variables by which a user makes the same choice. A final `*` stands for any ending.
    rivals: &'static [&'static str],
}

impl Host {
    /// A program there sees no other NIC, and every port has the same GID table.
    pub fn emulated(iwarp: bool) -> Self {
        let gid_indexes = if iwarp { Vec::new() } else { vec![Some(0)] };
        Self { is_emulated: true, gid_indexes, other_devices: Vec::new() }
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
        Self { is_emulated: false, gid_indexes, other_devices }
    }

    pub fn settings(&self) -> Vec<Setting> {
        let mut settings = self.for_ucx();
        if self.other_devices.is_empty() {
            settings.extend(for_mpi());
        }
        if self.is_emulated {
            settings.extend(for_emulator());
        }
        settings
    }

    fn for_ucx(&self) -> Vec<Setting> {
        let [first, rest @ ..] = &self.gid_indexes[..] else { return Vec::new() };
        let mut settings = vec![
            Setting::new("UCX_RC_VERBS_TX_MIN_SGE", 4, "UCX asks for 5 SGEs, and the NIC has 4.")
                .unless(&["UCX_RC_TX_MIN_SGE", "UCX_IB_TX_MIN_SGE", "UCX_TX_MIN_SGE"]),
            Setting::new(
                "UCX_WARN_UNUSED_ENV_VARS",
                "n",
                "Not every release of UCX reads all of these.",
            )
            .unless(&["UCX_*"]),
        ];
        // The rest would hold for every device.
        if !self.other_devices.is_empty() {
            return settings;
        }
        // UCX 1.14 and older cannot connect rc_verbs by TCP. They ignore `:aux`, and so drop it.
        let no_ud = "^ud,ud_verbs:aux,rc_verbs:aux";
        settings.push(match self.is_emulated {
            false => {
                Setting::new("UCX_TLS", no_ud, "There is no UD, so UCX connects its QPs by TCP.")
            }
            true => Setting::new(
                "UCX_TLS",
                qedr_emu_api::UCX_TLS,
                "There is no UD, so UCX connects its QPs by TCP. Shared memory would skip the NIC.",
            ),
        });
        settings.push(Setting::new(
            "UCX_FENCE_MODE",
            "weak",
            "Open MPI's atomics fail with UCX's default fences.",
        ));
        settings.push(Setting::new(
            "UCX_ADAPTIVE_PROGRESS",
            "n",
            "UCX would arm its CQs and never read the events, and an armed CQ keeps it from EDPM.",
        ));
        // Where ports differ, UCX finds each one's by trying address handles.
        if let Some(index) = first.filter(|_| rest.iter().all(|other| other == first)) {
            let reason = "The RoCE v2 GID that is likeliest to be routed.";
            settings
                .push(Setting::new("UCX_IB_GID_INDEX", index, reason).unless(&["UCX_GID_INDEX"]));
        }
        settings
    }
}

fn for_emulator() -> [Setting; 5] {
    [
        Setting::new("MPIR_CVAR_NOLOCAL", 1, "MPICH's shared memory would skip the NIC.")
            .unless(&["MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"]),
        Setting::new(
            "OMPI_MCA_osc_sm_priority",
            0,
            "Open MPI's shared windows would skip the NIC.",
        ),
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

fn for_mpi() -> [Setting; 4] {
    [
        Setting::new(
            "MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS",
            0,
            "MPICH would prefer libfabric's sockets to its verbs, for their ordered atomics.",
        )
        .unless(&["FI_PROVIDER"]),
        Setting::new(
            "OMPI_MCA_osc",
            "",
            "Debian turns off the one-sided components of Open MPI that can use this NIC.",
        ),
        Setting::new(
            "OMPI_MCA_osc_rdma_priority",
            1,
            "Open MPI's osc/rdma has no transport for this NIC, and would use TCP.",
        ),
        Setting::new(
            "OMPI_MCA_osc_ucx_priority",
            5,
            "Open MPI's osc/ucx needs a recent UCX, so osc/pt2pt comes first where it exists.",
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

    /// The user's variable that stands in the place of this setting, if there is one.
    pub fn overruled_by(&self) -> Option<String> {
        let names = || env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        [self.name].iter().chain(self.rivals).find_map(|rival| match rival.strip_suffix('*') {
            Some(start) => names().find(|name| name.starts_with(start)),
            None => names().find(|name| name == rival),
        })
    }
}

/// Gives `command` the settings about which the user has said nothing.
pub fn apply(command: &mut Command, host: &Host) {
    let settings = host.settings().into_iter().filter(|setting| setting.overruled_by().is_none());
    command.envs(settings.map(|setting| (setting.name, setting.value)));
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
            let settings = Host { gid_indexes, ..Host::default() }.settings();
            let index = settings.iter().find(|setting| setting.name == "UCX_IB_GID_INDEX");
            assert_eq!(index.map(|setting| setting.value.as_str()), expected);
        }
    }
}
