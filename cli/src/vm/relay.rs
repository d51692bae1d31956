//! The host's end of the channel: the command's streams, the signals for it, and its end.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::channel::{self, CHUNK_BYTES, Sender, Stream, ToGuest, ToHost};
use crate::process::{Ending, Interrupted};

const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
/// How long the command has to end after such a signal. Its kernel may be what is stuck.
const GRACE: Duration = Duration::from_secs(5);
const LONGEST_BOOT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Relayed {
    pub provider: Option<String>,
    pub provider_lines: Vec<u8>,
    /// `None` if the guest stopped first.
    pub ending: Option<Ending>,
}

/// The signals must be held back already, as a `Supervisor` holds them.
pub fn run(socket: UnixStream, has_started: Arc<AtomicBool>) -> Result<Relayed> {
    let passed = ENDING.into_iter().chain([Signal::SIGUSR1, Signal::SIGUSR2]).collect();
    let signals = SignalFd::with_flags(&passed, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let sender = Sender::new(socket.try_clone()?);
    let (finished, finishing) = io::pipe()?;
    // A thread, so that a signal gets through while nobody reads our output.
    let listener = thread::spawn({
        let (sender, has_started) = (sender.clone(), Arc::clone(&has_started));
        move || {
            let _closed_at_the_end = finishing;
            listen(socket, &sender, &has_started)
        }
    });
    let (mut deadline, mut interruption) = (Some(Instant::now() + LONGEST_BOOT), None);
    loop {
        let mut watched =
            [finished.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if ppoll(&mut watched, wait.map(Into::into), None)? == 0 {
            match interruption {
                Some(signal) => bail!(Interrupted(signal)),
                None if has_started.load(SeqCst) => deadline = None,
                None => return Ok(Relayed::default()),
            }
        } else if watched[0].any() == Some(true) {
            return listener.join().map_err(|_| anyhow!("the guest's channel failed"))?;
        } else if let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            if !has_started.load(SeqCst) {
                bail!(Interrupted(signal));
            }
            // If the guest has gone, the listener will say so.
            let _ = sender.send(ToGuest::Signal(signal as i32), &[]);
            if ENDING.contains(&signal) && interruption.is_none() {
                (deadline, interruption) = (Some(Instant::now() + GRACE), Some(signal));
            }
        }
    }
}

fn listen(socket: UnixStream, sender: &Sender, has_started: &AtomicBool) -> Result<Relayed> {
    let (mut port, mut relayed) = (BufReader::new(socket), Relayed::default());
    let [mut output, mut error] = [unbuffered(io::stdout())?, unbuffered(io::stderr())?];
    let (want_input, wanted) = mpsc::channel();
    let (input, input_sender) = (unbuffered(io::stdin())?, sender.clone());
    thread::spawn(move || feed(input, &wanted, &input_sender));
    while relayed.ending.is_none()
        && let Ok((message, data)) = channel::receive(&mut port)
    {
        match message {
            ToHost::Ready { provider } => {
                relayed.provider = Some(provider);
                has_started.store(true, SeqCst);
                sender.send(ToGuest::Start, &[])?;
            }
            ToHost::Written(stream) => {
                let file = if stream == Stream::Output { &mut output } else { &mut error };
                match file.write_all(&data) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        sender.send(ToGuest::Close(stream), &[])?;
                    }
                    written => written
                        .map_err(|error| anyhow!("cannot write the command's output: {error}"))?,
                }
            }
            ToHost::Counted => relayed.provider_lines = data,
            ToHost::WantInput => drop(want_input.send(())),
            ToHost::Exited(code) => relayed.ending = Some(Ending::Code(code)),
            ToHost::Killed(signal) => relayed.ending = Some(Ending::Signal(signal)),
            ToHost::Failed(why) => bail!("in the guest: {why}"),
        }
    }
    Ok(relayed)
}

fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

fn feed(mut input: File, wanted: &Receiver<()>, sender: &Sender) -> io::Result<()> {
    // In the background, reading the terminal then fails, instead of stopping the run.
    SigSet::from(Signal::SIGTTIN).thread_block()?;
    let mut buffer = [0; CHUNK_BYTES];
    wanted.iter().try_for_each(|()| {
        let length = input.read(&mut buffer).unwrap_or(0);
        sender.send(ToGuest::Input, &buffer[..length])
    })
}
