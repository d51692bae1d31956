//! The side channel between the two ends, which keeps them in step.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Longer than any wait for the NIC, so that those failures are the ones reported.
const PATIENCE: Duration = Duration::from_secs(60);

/// Any stream socket: the calls used here are the same for TCP.
pub struct Peer(UnixStream);

impl Peer {
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let stream = UnixStream::from(socket.into());
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
    }

    /// Trades results with the other end: gives both values, or fails at both ends if either did.
    pub fn trade<A: Serialize, T: DeserializeOwned>(&self, ours: Result<A>) -> Result<(A, T)> {
        let ours = ours.map_err(|error| format!("{error:#}"));
        let theirs: Result<T, String> = self.exchange(&ours).map_err(|error| {
            // Out of step now: make every later call fail at once.
            let _ = self.0.shutdown(Shutdown::Both);
            match error.kind() {
                io::ErrorKind::InvalidData => anyhow!("the other end is not this qedr-rs"),
                io::ErrorKind::WouldBlock => anyhow!("the other end stopped answering"),
                _ => anyhow!("the other end has gone"),
            }
        })?;
        let printable = |message: String| anyhow!(message.replace(char::is_control, " "));
        Ok((ours.map_err(printable)?, theirs.map_err(printable)?))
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

    /// Unbuffered, because the next round's process reads on from the same socket.
    fn exchange<T: DeserializeOwned>(&self, ours: &impl Serialize) -> io::Result<T> {
        const MAGIC: &[u8; 4] = b"QRS1";
        let mut stream = &self.0;
        let json = serde_json::to_vec(ours)?;
        let length = u16::try_from(json.len()).map_err(io::Error::other)?;
        stream.write_all(&[&MAGIC[..], &length.to_be_bytes(), &json].concat())?;

        let mut header = [0; 6];
        stream.read_exact(&mut header)?;
        if !header.starts_with(MAGIC) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut json = vec![0; u16::from_be_bytes([header[4], header[5]]).into()];
        stream.read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }
}
