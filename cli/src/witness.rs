//! Tells a signal to our process group, which the command has had too, from one to us alone.
//!
//! Nothing in a signal says which it was. So an idle process stands in the group, and is asked.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The hidden subcommand that calls [`serve`].
pub const SUBCOMMAND: &str = "witness";

pub struct Witness {
    process: Child,
    line: UnixStream,
}

impl Witness {
    #[allow(unsafe_code)]
    pub fn start() -> io::Result<Self> {
        let (line, far_end) = UnixStream::pair()?;
        // Under another name, or `pkill qedr-rs` would look like a signal to the group.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("signal").arg(SUBCOMMAND).env_remove("LD_PRELOAD");
        command.stdin(OwnedFd::from(far_end)).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(|| Ok(SigSet::all().thread_block()?)) };
        Ok(Self { process: command.spawn()?, line })
    }

    /// The signals that it has had since it was last asked.
    pub fn signals(&mut self) -> io::Result<Vec<i32>> {
        self.line.write_all(&[0])?;
        let mut count = [0];
        self.line.read_exact(&mut count)?;
        let mut numbers = vec![0; count[0].into()];
        self.line.read_exact(&mut numbers)?;
        Ok(numbers.into_iter().map(i32::from).collect())
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // This fails if it died and was collected, after which its id may be another's.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = self.process.kill();
            let _ = self.process.wait();
        }
    }
}

/// The life of the witness, which ends when its parent does.
pub fn serve() -> io::Result<()> {
    let pending = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let mut line = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    while line.read(&mut [0])? != 0 {
        let mut numbers = BTreeSet::new();
        while let Some(signal) = pending.read_signal()? {
            numbers.insert(signal.ssi_signo as u8);
        }
        line.write_all(&Vec::from_iter([numbers.len() as u8].into_iter().chain(numbers)))?;
    }
    Ok(())
}
