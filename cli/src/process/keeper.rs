//! The process that keeps a session's directory for a daemon, after `qedr-rs run` has ended.
//!
//! A daemon that detaches may load the provider at any later time. If the directory had gone, it
//! would get stock, or whatever another user had put under the same name. Only an ancestor can tell
//! when the last descendant has ended, so the keeper starts the command. It ends with the command,
//! unless that leaves something running.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, chdir, close, fork, setsid};

use super::wait_for_any;

/// A script may kill its server and end at once. That server is no daemon, and the next run may
/// want its address.
const STRAGGLERS_END_WITHIN: Duration = Duration::from_millis(300);

/// What must last for as long as any process of a command does.
pub struct Belongings<'a> {
    /// The keeper removes it at the end.
    pub directory: &'a Path,
    pub descriptors: Vec<RawFd>,
}

/// The keeper leaves the directory alone until this is dropped.
pub struct Keeper {
    process: Pid,
    line: UnixStream,
    /// Whether the command has ended and left processes running.
    pub has_daemons: bool,
}

impl Keeper {
    /// Calls `start` in a new keeper, and gives its result. This process must have one thread.
    #[allow(unsafe_code)]
    pub fn start(
        belongings: &Belongings,
        start: impl FnOnce() -> io::Result<Pid>,
    ) -> io::Result<(Self, Pid)> {
        let ((line, far_end), parent) = (UnixStream::pair()?, Pid::this());
        // SAFETY: with one thread, the child inherits no lock that is held. It never returns, so
        // nothing is dropped twice.
        let process = match unsafe { fork() }? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let has_failed = keep(belongings, start, &far_end, parent).is_err();
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(has_failed.into()) }
            }
        };
        drop(far_end);
        match receive(&line)? {
            [command, 0] => {
                line.set_nonblocking(true)?;
                Ok((Self { process, line, has_daemons: false }, Pid::from_raw(command)))
            }
            [_, errno] => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    /// How the command ended, if it has. The keeper sends SIGCHLD when it does.
    pub fn status(&mut self) -> Option<ExitStatus> {
        let [status, has_daemons] = receive(&self.line).ok()?;
        self.has_daemons = has_daemons != 0;
        if !self.has_daemons {
            let _ = waitpid(self.process, None);
        }
        Some(ExitStatus::from_raw(status))
    }
}

/// The life of the keeper. It has its parent's signals blocked.
fn keep(
    belongings: &Belongings,
    start: impl FnOnce() -> io::Result<Pid>,
    mut line: &UnixStream,
    parent: Pid,
) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_child_subreaper(true)?;
    let command = match start() {
        Ok(command) => command,
        Err(error) => return send(line, [0, error.raw_os_error().unwrap_or(libc::EINVAL)]),
    };
    // Whoever reads the command's output must not have to wait for the keeper.
    close_all_but(&[&belongings.descriptors[..], &[line.as_raw_fd()]].concat())?;
    send(line, [command.as_raw(), 0])?;

    let status = loop {
        if let Some((_, status)) = wait_for_any(0)?.filter(|(ended, _)| *ended == command) {
            break status.into_raw();
        }
    };
    let ended = Instant::now();
    let has_daemons = loop {
        match wait_for_any(libc::WNOHANG) {
            Ok(Some(_)) => {}
            Ok(None) if ended.elapsed() < STRAGGLERS_END_WITHIN => sleep(Duration::from_millis(5)),
            outcome => break outcome.is_ok(),
        }
    };
    if has_daemons {
        prctl::set_pdeathsig(None)?;
        setsid()?;
        chdir("/")?;
    }
    send(line, [status, has_daemons.into()])?;
    let _ = kill(parent, Signal::SIGCHLD);
    if !has_daemons {
        return Ok(());
    }
    // systemd-tmpfiles removes old files from /tmp, but not from a directory that is locked.
    let _lock = File::open(belongings.directory).inspect(|directory| drop(directory.try_lock()));
    while wait_for_any(0) != Err(Errno::ECHILD) {}
    let _parent_has_finished = line.read(&mut [0]);
    fs::remove_dir_all(belongings.directory)
}

fn close_all_but(kept: &[RawFd]) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let all: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    all.into_iter().filter(|open| !kept.contains(open)).for_each(|open| _ = close(open));
    Ok(())
}

fn send(mut line: &UnixStream, numbers: [i32; 2]) -> io::Result<()> {
    line.write_all(numbers.map(i32::to_ne_bytes).as_flattened())
}

fn receive(mut line: &UnixStream) -> io::Result<[i32; 2]> {
    let mut numbers = [[0; 4]; 2];
    line.read_exact(numbers.as_flattened_mut())?;
    Ok(numbers.map(i32::from_ne_bytes))
}
