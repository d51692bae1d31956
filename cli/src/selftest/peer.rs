//! The side channel between the two ends, which keeps them in step: one line of JSON at a time.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// Gives way to any message that says more.
const GONE: &str = "the other end has gone";
const LONGEST_LINE: u64 = 1 << 16;
/// Ends what [`Peer::relay`] passes on. No JSON is empty.
const END_OF_RELAY: &[u8] = b"\n";

pub struct Peer {
    /// Any stream socket: the calls used here are the same for TCP.
    socket: UnixStream,
    reader: Mutex<BufReader<UnixStream>>,
}

impl Peer {
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = UnixStream::from(socket.into());
        Ok(Self { reader: BufReader::new(socket.try_clone()?).into(), socket })
    }

    pub fn wait_at_most(&self, limit: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(limit))
    }

    /// Trades results with the other end: gives both values, or fails at both ends if either did.
    pub fn trade<A: Serialize, T: DeserializeOwned>(&self, ours: Result<A>) -> Result<(A, T)> {
        match ours {
            Ok(ours) => {
                let theirs = self.exchange(&Ok(&ours)).map_err(|why| joined([why]))?;
                Ok((ours, theirs))
            }
            Err(error) => {
                // The other end may be at any step, so its value may be of any type.
                let ours = format!("{error:#}");
                let theirs = self.exchange::<IgnoredAny>(&Err::<(), _>(&ours)).err();
                Err(joined(theirs.into_iter().chain([ours])))
            }
        }
    }

    /// As [`Peer::trade`], giving only the other end's value.
    pub fn swap<T: DeserializeOwned>(&self, ours: Result<impl Serialize>) -> Result<T> {
        Ok(self.trade(ours)?.1)
    }

    /// As [`Peer::trade`], for a value that stays here.
    pub fn agree<T>(&self, ours: Result<T>) -> Result<T> {
        self.swap::<()>(ours.as_ref().map(|_| ()).map_err(|error| anyhow!("{error:#}")))?;
        ours
    }

    /// Returns when the other end has got here too.
    pub fn meet(&self) -> Result<()> {
        self.agree(Ok(()))
    }

    /// Fails if the other end has, so that nobody waits for what it will not send. Reads nothing.
    pub fn ensure_working(&self) -> Result<()> {
        let mut reader = self.reader.lock().expect("a reader does not panic");
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        if !reader.buffer().is_empty() || poll(&mut socket, PollTimeout::ZERO)? > 0 {
            let next = reader.fill_buf().unwrap_or_default();
            ensure!(!next.is_empty() && !next.starts_with(br#"{"Err""#), GONE);
        }
        Ok(())
    }

    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Lends this channel to a process, as the socket that `run` is given. The other end does
    /// likewise. Wherever either process stops, this channel is in step afterwards.
    pub fn relay<T>(&self, run: impl FnOnce(OwnedFd) -> T) -> Result<T> {
        let (near, far) = UnixStream::pair()?;
        let near = Self::new(near)?;
        thread::scope(|scope| {
            let outward = scope.spawn(|| {
                while let Ok(line) = near.read_line() {
                    (&self.socket).write_all(&line)?;
                }
                (&self.socket).write_all(END_OF_RELAY)
            });
            let inward = scope.spawn(|| {
                let mut line = self.read_line();
                while let Some(bytes) = line.as_deref().ok().filter(|&line| line != END_OF_RELAY) {
                    // The process may have ended.
                    let _ = (&near.socket).write_all(bytes);
                    line = self.read_line();
                }
                let _ = near.socket.shutdown(Shutdown::Write);
                line.map(drop)
            });
            let outcome = run(far.into());
            near.hang_up();
            let mut results = [inward, outward].into_iter().map(|thread| thread.join());
            let relayed = results.try_for_each(|result| result.expect("a relay does not panic"));
            relayed.map(|()| outcome).map_err(|error| anyhow!(describe(&error)))
        })
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        ours: &Result<impl Serialize, &String>,
    ) -> Result<T, String> {
        let exchange = || {
            // An end that has gone may have said why, so the read is what counts.
            let _ = (&self.socket).write_all((serde_json::to_string(ours)? + "\n").as_bytes());
            serde_json::from_slice(&self.read_line()?).or(Err(io::ErrorKind::InvalidData.into()))
        };
        exchange().unwrap_or_else(|error| {
            // Out of step now: make every later call fail at once.
            self.hang_up();
            Err(describe(&error).into())
        })
    }

    fn read_line(&self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        let mut reader = self.reader.lock().expect("a reader does not panic");
        reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => Ok(line),
            _ if line.len() as u64 == LONGEST_LINE => Err(io::ErrorKind::InvalidData.into()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

fn describe(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::InvalidData => "the other end is not this qedr-rs",
        io::ErrorKind::WouldBlock => "the other end stopped answering",
        _ => GONE,
    }
}

/// The failures of both ends, each once, in the same words at both.
pub fn joined(messages: impl IntoIterator<Item = String>) -> anyhow::Error {
    let messages: Vec<_> =
        messages.into_iter().map(|message| message.replace(char::is_control, " ")).collect();
    let mut parts: BTreeSet<_> = messages.iter().flat_map(|text| text.split("; and ")).collect();
    if parts.iter().any(|part| !part.ends_with(GONE)) {
        parts.retain(|part| !part.ends_with(GONE));
    }
    anyhow!(Vec::from_iter(parts).join("; and "))
}
