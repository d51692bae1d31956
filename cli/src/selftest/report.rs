//! The self-test's result. `--json` prints it as it stands here, so no key may go or change.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use serde::Serialize;
use serde_json::Value;

use super::checks::{Cell, Check, Findings, Latency, QpNumbers};
use super::conclusion::Conclusion;
use super::ports::Port;
use super::speed::Speed;
use crate::libibverbs::Libibverbs;
use crate::nic::{self, Gid};
use crate::settings;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub passed: bool,
    /// The worst of the links'.
    pub conclusion: Conclusion,
    pub kernel: String,
    pub architecture: &'static str,
    /// Marvell's own `qedr.ko` has a version, and so had Linux's at first.
    pub qedr_module: Option<String>,
    pub in_guest: bool,
    pub libibverbs: Libibverbs,
    pub settings: BTreeMap<&'static str, String>,
    pub links: Vec<LinkReport>,
}

#[derive(Serialize)]
pub struct LinkReport {
    pub kind: LinkKind,
    pub emulated: bool,
    /// This host's first.
    pub ends: [EndReport; 2],
    pub stock_provider: Option<PathBuf>,
    /// What this host's kernel does with them.
    pub qp_numbers: Option<QpNumbers>,
    pub conclusion: Conclusion,
    pub first_send: FirstSend,
    /// There are none if our first SEND failed.
    pub checks: Vec<CheckReport>,
    pub speed: Option<Speed>,
}

/// One SEND each way, with stock's doorbells and no bursts, which shows whether the link works.
#[derive(Serialize)]
pub struct FirstSend {
    pub ours: Outcome,
    pub stock: Outcome,
}

#[derive(Clone, Copy, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum LinkKind {
    #[strum(to_string = "loopback")]
    Loopback,
    #[strum(to_string = "two ports")]
    TwoPorts,
    #[strum(to_string = "two hosts")]
    TwoHosts,
}

#[derive(Serialize)]
pub struct EndReport {
    #[serde(flatten)]
    pub port: Port,
    /// The one that was used, or else the first that was tried.
    pub gid: Gid,
}

#[derive(Serialize)]
pub struct CheckReport {
    pub name: Check,
    pub inference: &'static str,
    pub ours: Outcome,
    /// For comparison only: it cannot fail the test.
    pub stock: Outcome,
    /// The settings with which a check that failed has passed.
    pub avoided_by: Option<String>,
}

#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub status: Status,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub opcodes: Vec<Cell>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub latencies: Vec<Latency>,
    /// As in `QEDR_RS_STATS`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Value>,
}

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Status {
    Passed,
    NotTried { reason: String },
    Failed { reason: String },
}

impl Report {
    pub fn new(libibverbs: Libibverbs, links: Vec<LinkReport>) -> Self {
        let line = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let setting = |name| Some((name, env::var(name).ok()?));
        let worst = links.iter().map(|link| link.conclusion).max();
        let conclusion = worst.unwrap_or(Conclusion::Incomplete);
        Self {
            version: env!("CARGO_PKG_VERSION"),
            passed: !conclusion.is_failure(),
            conclusion,
            kernel: line("/proc/sys/kernel/osrelease").unwrap_or_default(),
            architecture: env::consts::ARCH,
            qedr_module: line("/sys/module/qedr/version"),
            in_guest: nic::is_in_guest(),
            libibverbs,
            settings: [settings::DOORBELLS, settings::DPM]
                .into_iter()
                .filter_map(setting)
                .collect(),
            links,
        }
    }
}

impl Outcome {
    pub fn new(result: Result<Findings, String>, counts: Option<Value>) -> Self {
        let (failure, Findings { obstacle, cells, latencies }) = match result {
            Ok(findings) => (findings.cells.iter().find_map(Cell::failure), findings),
            Err(reason) => (Some(reason), Findings::default()),
        };
        let status = match (failure, obstacle) {
            (Some(reason), _) => Status::Failed { reason },
            (None, Some(reason)) => return Self::not_tried(reason),
            (None, None) => Status::Passed,
        };
        Self { status, opcodes: cells, latencies, counts }
    }

    /// Of a job that has nothing to say but whether it failed.
    pub fn of<T>(result: &Result<T, String>) -> Self {
        Self::new(result.as_ref().map(|_| Findings::default()).map_err(Clone::clone), None)
    }

    pub fn not_tried(reason: String) -> Self {
        let status = Status::NotTried { reason };
        Self { status, opcodes: Vec::new(), latencies: Vec::new(), counts: None }
    }

    pub fn has_passed(&self) -> bool {
        matches!(self.status, Status::Passed)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.status, Status::Failed { .. })
    }
}
