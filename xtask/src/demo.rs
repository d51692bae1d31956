//! `cargo xtask demo`: the system's `ibv_rc_pingpong` between two emulated NICs.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::packages;

const SIZES: [u32; 3] = [64, 4096, 16384];
const EXCHANGES: &str = "1000";

pub fn run(sh: &Shell) -> Result<()> {
    packages::install(sh, packages::VERBS)?;
    let command = crate::build_release(sh)?.join("qedr-rs");
    let all_stats: Vec<_> =
        SIZES.iter().map(|&size| ping_pong(sh, &command, size)).collect::<Result<_>>()?;

    let provider = all_stats[0]["provider"].as_str().context("no provider served the device")?;
    println!("\nProvider: {provider}");
    println!(
        "The client's {EXCHANGES} sends, by doorbell path (times above are the emulator's):\n"
    );
    println!("{:>8} {:>6} {:>6} {:>6}", "bytes", "EDPM", "LDPM", "plain");
    for (size, stats) in SIZES.iter().zip(&all_stats) {
        let [edpm, ldpm, plain] =
            ["edpm", "ldpm", "sq_doorbells"].map(|key| stats[key].to_string());
        println!("{size:>8} {edpm:>6} {ldpm:>6} {plain:>6}");
    }
    Ok(())
}

/// Returns the client's `--stats`.
fn ping_pong(sh: &Shell, command: &Path, size: u32) -> Result<Value> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let (size, port_text) = (size.to_string(), port.to_string());
    let program = ["ibv_rc_pingpong", "-g", "0", "-s", &size, "-n", EXCHANGES, "-p", &port_text];
    let stats = command.with_file_name("demo-stats.json");

    let mut server = Command::from(cmd!(sh, "{command} run --emulate -- {program...}"));
    let mut server = Server(server.stdout(Stdio::null()).spawn()?);
    while !is_listening(port) {
        ensure!(server.0.try_wait()?.is_none(), "the server ended before it listened");
        thread::sleep(Duration::from_millis(10));
    }
    println!();
    cmd!(sh, "{command} run --emulate --stats {stats} -- {program...} 127.0.0.1").run()?;
    ensure!(server.0.wait()?.success(), "the server failed");
    Ok(serde_json::from_str(&sh.read_file(stats)?)?)
}

/// Connecting to find out would use up the server's only `accept`.
fn is_listening(port: u16) -> bool {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

/// Ends the server if the client fails, with a signal that lets it clean up.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let pid = self.0.id().to_string();
            let _ = Command::new("sh").args(["-c", r#"kill "$0""#, &pid]).status();
            let _ = self.0.wait();
        }
    }
}
