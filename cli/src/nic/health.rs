//! What is wrong with a card that still works: old firmware, and QP numbers that have leaked.

use std::io;
use std::process::Command;

use qedr_client::{Context, Link, QpConfig};
use serde_json::Value;

use super::{Nic, Protocol};

/// The last firmware whose release notes have a fix to EDPM.
const SOUND_FIRMWARE: [u32; 4] = [8, 59, 1, 0];
/// QPs to create. They fill the gaps among the taken numbers, so that those above a gap count too.
const SAMPLE: u32 = 32;
/// Fewer may be QPs that came or went between the two counts.
const FEWEST_LEAKED: u32 = 16;
/// Without a count of live QPs, fewer may well be those of a running job.
const FEWEST_TAKEN: u32 = 512;

#[derive(Debug, PartialEq)]
pub struct Warning {
    /// Stable, for scripts.
    pub code: &'static str,
    pub problem: String,
    pub remedy: &'static str,
}

/// A device's QP numbers.
struct Numbers {
    all: u32,
    /// At least this many are not free.
    taken: u32,
    /// The QPs that exist, if the kernel tells.
    live: Option<u32>,
}

/// Creates a few QPs on `nic` for a moment. What cannot be found out gives no warning.
pub fn warnings(nic: &Nic) -> Vec<Warning> {
    if nic.protocol != Protocol::Roce {
        return Vec::new();
    }
    let leak = Numbers::count(&nic.name).ok().and_then(|numbers| numbers.warning(&nic.name));
    old_firmware(nic).into_iter().chain(leak).collect()
}

fn old_firmware(nic: &Nic) -> Option<Warning> {
    let (name, firmware) = (&nic.name, nic.firmware.as_deref()?);
    let version = nic.firmware_version()?;
    let sound = SOUND_FIRMWARE.map(|part| part.to_string()).join(".");
    (nic.edpm == Some(true) && version < SOUND_FIRMWARE).then(|| Warning {
        code: "old_firmware",
        problem: format!("{name}'s firmware is {firmware}, and EDPM had fixes until {sound}"),
        remedy: "The qed driver loads this firmware, so upgrade the kernel (Linux 6.1 has it) \
                 or Marvell's driver. Until then, run `qedr-rs selftest`, and set QEDR_RS_DPM=off if \
                 it fails.",
    })
}

impl Numbers {
    /// The kernel gives out the lowest free number, so all that it passes over are taken.
    fn count(device: &str) -> io::Result<Self> {
        let context = Context::open(device)?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(1)?);
        let all = context.query_device()?.max_qp as u32;
        let config = QpConfig { send_depth: 1, recv_depth: 1, ..QpConfig::rc(&cq) };
        // In INIT, as stock would lose the number of a QP that is destroyed in RESET.
        let create = |_| {
            let qp = pd.create_qp(&config)?;
            qp.to_init(&Link::default()).map(|()| qp)
        };
        let live_before = live_qps(&context);
        let (qps, refusals): (Vec<io::Result<_>>, _) =
            (0..SAMPLE).map(create).partition(Result::is_ok);
        let (created, highest) =
            (qps.len() as u32, qps.iter().flatten().map(|qp| qp.number()).max());
        drop(qps);
        // The memlock limit gives the same error as a card with no number left.
        let is_full = refusals
            .iter()
            .all(|it| it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::OutOfMemory))
            && pd.register(64 << 10).is_ok();
        // Each QP has two icids, and the lower is the low half of its number.
        let taken = match highest {
            Some(number) => ((number & 0xffff) / 2 + 1).saturating_sub(created),
            None if is_full => all,
            None => 0,
        };
        Ok(Self { all, taken: taken.min(all), live: live_before.max(live_qps(&context)) })
    }

    fn warning(&self, device: &str) -> Option<Warning> {
        let Self { all, taken, live } = *self;
        let problem = match live.map(|live| taken.saturating_sub(live)) {
            Some(leaked @ FEWEST_LEAKED..) => {
                format!("at least {leaked} of {device}'s {all} QP numbers have leaked")
            }
            None if taken >= FEWEST_TAKEN => format!(
                "at least {taken} of {device}'s {all} QP numbers are taken, and have leaked unless \
                 running programs hold that many QPs"
            ),
            _ => return None,
        };
        Some(Warning {
            code: "leaked_qp_numbers",
            problem,
            remedy: "Linux's qed loses the number of each QP that the stock provider destroys unused. \
                     When no job is running, `sudo modprobe -r qedr && sudo modprobe qedr` frees them, \
                     and `sudo qedr-rs enable` stops the leak.",
        })
    }
}

/// Asks iproute2's `rdma`, or the emulator, whose devices the kernel does not know.
fn live_qps(context: &Context) -> Option<u32> {
    if qedr_emu_api::is_emulated() {
        return qedr_emu_api::numbers_elsewhere(context.descriptor()).ok();
    }
    let output =
        Command::new("rdma").args(["--json", "resource", "show", &context.name()]).output().ok()?;
    serde_json::from_slice::<Value>(&output.stdout).ok()?[0]["qp"].as_u64()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firmware_is_old_before_the_last_fix_and_only_with_edpm() {
        let is_old = |firmware: &str, edpm| {
            let nic = Nic { firmware: Some(firmware.into()), edpm: Some(edpm), ..Nic::default() };
            old_firmware(&nic).is_some()
        };
        for old in ["8.37.7.0", "8.42.2.0", "8.59.0.0", "8.7.0.0", "7.100.0.0", "8.33. 1.0"] {
            assert!(is_old(old, true) && !is_old(old, false), "{old}");
        }
        for other in ["8.59.1.0", "8.70.4.0", "8.100.0.0", "10.0.0.0", "", "8.42", "unknown"] {
            assert!(!is_old(other, true), "{other}");
        }
    }

    #[test]
    fn numbers_have_leaked_if_no_live_qp_accounts_for_them() {
        let problem =
            |taken, live| Some(Numbers { all: 8192, taken, live }.warning("qedr0")?.problem);
        let leaked = "at least 600 of qedr0's 8192 QP numbers have leaked";
        assert_eq!(problem(700, Some(100)).as_deref(), Some(leaked));
        assert!(problem(700, None).unwrap().contains("unless running programs"));
        for (taken, live) in [(0, Some(1)), (5000, Some(4990)), (100, Some(5000)), (300, None)] {
            assert_eq!(problem(taken, live), None);
        }
    }
}
