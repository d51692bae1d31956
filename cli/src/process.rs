//! Running a command so that signals reach it and nothing is left behind.

pub mod executable;
pub mod keeper;

use std::cell::Cell;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpgid, getpgrp};

use self::keeper::{Belongings, Keeper};
use crate::witness::Witness;

const ENDING_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
/// These stop and continue us along with the command.
const JOB_CONTROL: [Signal; 4] =
    [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];
/// These come of what this process itself does.
const OUR_OWN: [Signal; 5] =
    [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE, Signal::SIGPIPE];
/// `timeout` signals us and then the group, and Slurm each process in turn. A signal is passed on
/// only if the group has not had it by this time.
const GROUP_FOLLOWS_WITHIN: Duration = Duration::from_millis(200);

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
    fn of(command: &Command, cause: io::Error) -> Self {
        Self { program: command.get_program().into(), cause }
    }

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
        let mut held = SigSet::all();
        JOB_CONTROL.into_iter().chain(OUR_OWN).for_each(|signal| held.remove(signal));
        let original_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        restore_default(Signal::SIGCHLD);
        prctl::set_child_subreaper(true)?;
        let signals = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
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
        let witness = Witness::start().context("cannot start a process")?;
        let child = self.start(command).map_err(|cause| StartError::of(command, cause))?;
        self.attend(child, witness, limit, || reap(child))
    }

    /// As [`Self::run`]. If the command leaves processes running, this gives the keeper that now
    /// holds its `belongings`.
    pub fn run_kept(
        &self,
        command: &mut Command,
        belongings: &Belongings,
    ) -> Result<(Ending, Option<Keeper>)> {
        let witness = Witness::start().context("cannot start a process")?;
        let (mut keeper, child) = Keeper::start(belongings, || self.start(command))
            .map_err(|cause| StartError::of(command, cause))?;
        // If the keeper is killed, the command becomes our own child.
        let ending =
            self.attend(child, witness, None, || reap(child).or_else(|| keeper.status()))?;
        let has_daemons = keeper.has_daemons && self.interruption.get().is_none();
        Ok((ending, has_daemons.then_some(keeper)))
    }

    /// Passes signals on to `child` until it has a `status`.
    fn attend(
        &self,
        child: Pid,
        mut witness: Witness,
        limit: Option<Duration>,
        mut status: impl FnMut() -> Option<ExitStatus>,
    ) -> Result<Ending> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        // These may be older than the command.
        self.take_signals()?.into_iter().for_each(|signal| send(child, signal));
        let (mut waiting, mut due) = (Vec::new(), None::<Instant>);
        loop {
            if let Some(status) = status() {
                drop(witness);
                self.take_signals()?;
                if self.interruption.get().is_some() {
                    end_descendants()?;
                }
                return Ok(status.into());
            }
            if let Some(limit) = limit.filter(|_| deadline <= Some(Instant::now())) {
                // With no wait: it may be stuck in a driver.
                kill(child, Signal::SIGKILL)?;
                bail!("timed out after {} s", limit.as_secs());
            }
            if due.take_if(|due| *due <= Instant::now()).is_some() {
                let to_group = witness.signals().unwrap_or_default();
                let is_in_group = getpgid(Some(child)) == Ok(getpgrp());
                let missed = |signal: &i32| !(is_in_group && to_group.contains(signal));
                waiting.drain(..).filter(missed).for_each(|signal| send(child, signal));
            }
            let next = due.into_iter().chain(deadline).min();
            let wait = next.map(|next| next.saturating_duration_since(Instant::now()).into());
            ppoll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], wait, None)?;
            for signal in self.take_signals()? {
                let is_new = !waiting.contains(&signal);
                if is_new {
                    due = Some(Instant::now() + GROUP_FOLLOWS_WITHIN);
                }
                // As in the kernel, only real-time signals queue up.
                if is_new || signal >= libc::SIGRTMIN() {
                    waiting.push(signal);
                }
            }
        }
    }

    /// The signals that have come and are meant for the command.
    fn take_signals(&self) -> Result<Vec<i32>> {
        let mut numbers = Vec::new();
        while let Some(received) = self.signals.read_signal()? {
            let number = received.ssi_signo as i32;
            if let Some(signal) = ENDING_SIGNALS.into_iter().find(|end| *end as i32 == number) {
                self.interruption.set(Some(signal));
            }
            numbers.extend((number != libc::SIGCHLD).then_some(number));
        }
        Ok(numbers)
    }

    #[allow(unsafe_code)]
    fn start(&self, command: &mut Command) -> io::Result<Pid> {
        let mask = self.original_mask;
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe {
            command.pre_exec(move || {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            });
        }
        command.spawn().map(|child| Pid::from_raw(child.id() as i32))
    }
}

#[allow(unsafe_code)]
fn send(to: Pid, signal: i32) {
    // SAFETY: no memory is involved. nix's wrapper cannot send a real-time signal.
    unsafe { libc::kill(to.as_raw(), signal) };
}

/// Collects the children that have ended, adopted ones included, until `wanted` is among them.
fn reap(wanted: Pid) -> Option<ExitStatus> {
    let mut ended = std::iter::from_fn(|| wait_for_any(libc::WNOHANG).ok()?);
    ended.find(|(child, _)| *child == wanted).map(|(_, status)| status)
}

/// Collects one child. With `WNOHANG`, it gives `None` if they are all still running.
#[allow(unsafe_code)]
fn wait_for_any(flags: i32) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is writable. nix's wrapper cannot report a real-time signal.
    let child = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags) })?;
    Ok((child != 0).then(|| (Pid::from_raw(child), ExitStatus::from_raw(status))))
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
