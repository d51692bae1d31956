//! Running a command so that signals reach it and nothing is left behind.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

const ENDING_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// How this process is to end, once it has cleaned up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Code(u8),
    Signal(i32),
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Code(status.code().unwrap_or(1) as u8), Self::Signal)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(number) => write!(f, "was killed by signal {number}"),
        }
    }
}

impl Ending {
    pub const SUCCESS: Self = Self::Code(0);

    /// A shell stops a loop on Ctrl-C only if the command died of that signal.
    pub fn finish(self) -> ExitCode {
        match self {
            Self::Code(code) => code.into(),
            Self::Signal(number) => {
                if let Ok(signal) = Signal::try_from(number) {
                    // The core worth having is the command's.
                    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
                    let _ = prctl::set_dumpable(false);
                    restore_default(signal);
                    let _ = SigSet::from(signal).thread_unblock();
                    let _ = signal::raise(signal);
                }
                (128 + number as u8).into()
            }
        }
    }
}

#[allow(unsafe_code)]
fn restore_default(signal: Signal) {
    // SAFETY: no handler is installed. It fails only for signals that cannot have one.
    let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
}

#[derive(Debug)]
pub struct StartError {
    program: OsString,
    cause: io::Error,
}

impl StartError {
    /// What a shell would give.
    pub fn exit_code(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.cause.kind() {
            io::ErrorKind::NotFound => write!(f, "{}: command not found", self.program.display()),
            _ => write!(f, "cannot run {}: {}", self.program.display(), self.cause),
        }
    }
}

impl std::error::Error for StartError {}

/// Unwinds to `main`, which then dies of the signal.
#[derive(Debug)]
pub struct Interrupted(pub Signal);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "interrupted by {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

/// Holds back the signals that would end this process. Make it before any file or thread.
pub struct Supervisor {
    signals: SignalFd,
    original_mask: SigSet,
    interruption: Cell<Option<Signal>>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        let mut held = SigSet::from_iter(ENDING_SIGNALS);
        held.extend([Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGCHLD]);
        let original_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        restore_default(Signal::SIGCHLD);
        prctl::set_child_subreaper(true)?;
        let signals = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { signals, original_mask, interruption: Cell::new(None) })
    }

    pub fn stop_if_interrupted(&self) -> Result<(), Interrupted> {
        self.interruption.get().map_or(Ok(()), |signal| Err(Interrupted(signal)))
    }

    /// Runs `command` to its end. If it was interrupted, whatever it started is ended too.
    pub fn run(&self, command: &mut Command) -> Result<Ending> {
        self.run_within(command, None)
    }

    /// As [`Self::run`], but kills the command and fails when `limit` has passed.
    pub fn run_within(&self, command: &mut Command, limit: Option<Duration>) -> Result<Ending> {
        let start = Instant::now();
        let child = self.start(command)?;
        let mut watched = [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)];
        let mut may_predate_child = poll(&mut watched, PollTimeout::ZERO)? > 0;
        loop {
            if let Some(limit) = limit {
                let left = PollTimeout::try_from(limit.saturating_sub(start.elapsed()))?;
                if poll(&mut watched, left)? == 0 {
                    // With no wait: it may be stuck in a driver.
                    kill(child, Signal::SIGKILL)?;
                    bail!("timed out after {} s", limit.as_secs());
                }
            }
            let Some(received) = self.signals.read_signal()? else { continue };
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            if signal != Signal::SIGCHLD {
                if ENDING_SIGNALS.contains(&signal) {
                    self.interruption.set(Some(signal));
                }
                // The terminal sends its keys to the command too, but a hang-up may reach us alone.
                let is_key = received.ssi_code == libc::SI_KERNEL && signal != Signal::SIGHUP;
                if may_predate_child || !is_key {
                    kill(child, signal)?;
                }
            } else if let Some(status) = reap(child) {
                if self.interruption.get().is_some() {
                    end_descendants()?;
                }
                return Ok(status.into());
            }
            may_predate_child = false;
        }
    }

    #[allow(unsafe_code)]
    fn start(&self, command: &mut Command) -> Result<Pid, StartError> {
        let mask = self.original_mask;
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe {
            command.pre_exec(move || {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            });
        }
        match command.spawn() {
            Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
            Err(cause) => Err(StartError { program: command.get_program().into(), cause }),
        }
    }
}

/// Collects the children that have ended, adopted ones included, until `wanted` is among them.
#[allow(unsafe_code)]
fn reap(wanted: Pid) -> Option<ExitStatus> {
    let mut status = 0;
    loop {
        // SAFETY: `status` is writable. nix's wrapper cannot report a real-time signal.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            ..=0 => return None,
            pid if pid == wanted.as_raw() => return Some(ExitStatus::from_raw(status)),
            _ => {}
        }
    }
}

/// As a subreaper we inherit each generation when the one before it dies.
fn end_descendants() -> io::Result<()> {
    loop {
        let killed: Vec<_> =
            children()?.filter(|&child| kill(child, Signal::SIGKILL).is_ok()).collect();
        if killed.is_empty() {
            return Ok(());
        }
        for child in killed {
            let _ = waitpid(child, None);
        }
    }
}

fn children() -> io::Result<impl Iterator<Item = Pid>> {
    let ours = format!("\nPPid:\t{}\n", Pid::this());
    Ok(fs::read_dir("/proc")?.filter_map(move |entry| {
        let entry = entry.ok()?;
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).contains(&ours).then(|| Pid::from_raw(pid))
    }))
}
