//! What is worth knowing though nothing is broken. A hint does not change the exit status.

use serde::Serialize;
use strum::IntoEnumIterator;

use super::processes::{Process, Restart};
use crate::nic::{self, Nic};

/// The first of Marvell's releases that is free of each crash.
const SRQ_CRASH_MENDED: [u32; 4] = [8, 70, 2, 0];
const READ_CRASH_MENDED: [u32; 4] = [8, 70, 4, 0];

#[derive(Serialize)]
pub struct Hint {
    /// Stable, for scripts.
    code: &'static str,
    pub hint: String,
    pub remedy: String,
}

pub fn about(nics: &[Nic], processes: &[Process]) -> Vec<Hint> {
    let restarts = Restart::iter().filter_map(|reason| restart(reason, processes));
    restarts.chain(no_pass(nics)).chain(firmware_crashes(nics)).collect()
}

fn restart(reason: Restart, processes: &[Process]) -> Option<Hint> {
    let those = processes.iter().filter(|process| process.restart == Some(reason));
    let names: Vec<_> = those.map(Process::to_string).collect();
    (!names.is_empty()).then(|| Hint {
        code: "restart",
        hint: format!("these processes still use {reason}: {}", names.join(", ")),
        remedy: "Restart them. A process keeps the provider that it first loaded.".into(),
    })
}

fn no_pass(nics: &[Nic]) -> Option<Hint> {
    let names = nic::without_pass(nics)?;
    Some(Hint {
        code: "no_pass",
        hint: format!("qedr-rs takes no shortcuts on {names}, so fewer sends go by EDPM"),
        remedy: format!("To get them, {}.", nic::HOW_TO_PASS),
    })
}

fn firmware_crashes(nics: &[Nic]) -> Option<Hint> {
    let versions = nics.iter().filter_map(Nic::firmware_version);
    let version = versions.min().filter(|oldest| *oldest < READ_CRASH_MENDED)?;
    let on_srqs = match version < SRQ_CRASH_MENDED {
        true => ", or with more than 32 SRQs in use, as when a host has more than 32 UCX ranks",
        false => "",
    };
    Some(Hint {
        code: "firmware_crashes",
        hint: format!(
            "by Marvell's release notes, firmware {} can crash the host under many RDMA read \
             responses{on_srqs}",
            version.map(|part| part.to_string()).join(".")
        ),
        remedy: "That holds on either provider. Linux loads no later firmware than 8.59.1.0, and \
                 Marvell's driver has the fixes from firmware 8.70.4.0."
            .into(),
    })
}
