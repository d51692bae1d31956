//! The guest's three ports, which reach each other over the wire from one network namespace.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use qedr_vm::{ADDRESSES, NICS};

use super::job::Job;

const SETTINGS: [(&str, &str); 3] = [
    // Linux would drop a packet that comes from one of its own addresses,
    ("ipv4/conf/all/accept_local", "1"),
    // and would answer ARP for every address on every port.
    ("ipv4/conf/all/arp_ignore", "1"),
    ("ipv6/conf/all/accept_dad", "0"),
];

pub fn set_up(job: &Job) -> Result<()> {
    let set = |name: &str, value| fs::write(format!("/proc/sys/net/{name}"), value);
    SETTINGS.into_iter().try_for_each(|(name, value)| set(name, value))?;
    let mut script = String::from("link set lo up\n");
    for (port, address) in ADDRESSES.iter().enumerate() {
        // Link-local addresses then work at once.
        set(&format!("ipv6/conf/eth{port}/accept_dad"), "0")?;
        script += &format!("link set eth{port} up\naddress add {address}/24 dev eth{port}\n");
    }
    run_batch(&job.ip, &script)?;
    run_batch(&job.rdma, &format!("link add rxe0 type rxe netdev eth{NICS}\n"))?;
    // The kernel fills the GID tables in the background. An iWARP port has no types.
    for (device, index) in [("qedr0", 3), ("qedr1", 3), ("rxe0", 1)] {
        let path = format!("/sys/class/infiniband/{device}");
        let kind = fs::read_to_string(format!("{path}/node_type"))
            .context(format!("there is no {device}"))?;
        if !kind.contains("RNIC") {
            let entry = format!("{path}/ports/1/gid_attrs/types/{index}");
            wait_for(&entry, || fs::read(&entry).ok())?;
        }
    }
    Ok(())
}

fn run_batch(program: &OsStr, script: &str) -> Result<()> {
    let mut command = Command::new(program);
    command.args(["-b", "-"]).env_clear().stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    child.stdin.take().context("no pipe")?.write_all(script.as_bytes())?;
    let output = child.wait_with_output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", program.display(), message.trim());
    Ok(())
}

/// For what the kernel makes a moment after it was asked.
pub fn wait_for<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = find() {
            return Ok(found);
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "{what} did not appear");
        thread::sleep(Duration::from_millis(10));
    }
}
