//! The messages between the host and the guest's `init`, over one virtio serial port.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

/// The most data in one message.
pub const CHUNK_BYTES: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Output,
    Error,
}

/// Each may be followed by data.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHost {
    /// The guest has booted, and this library serves its NICs. It waits for [`ToGuest::Start`].
    Ready {
        provider: String,
    },
    Written(Stream),
    /// Input comes only when asked for, so that a signal never waits behind it.
    WantInput,
    /// The data is the provider's lines of counts.
    Counted,
    Exited(u8),
    Killed(i32),
    /// The command could not be run, for a reason other than itself.
    Failed(String),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGuest {
    Start,
    /// With no data, the input has ended.
    Input,
    /// Nobody reads the stream any more.
    Close(Stream),
    Signal(i32),
}

/// One end's way to send, which its threads share.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(port)))
    }

    pub fn send(&self, message: impl Serialize, data: &[u8]) -> io::Result<()> {
        let message = serde_json::to_vec(&message)?;
        let lengths = [message.len(), data.len()].map(|length| (length as u32).to_le_bytes());
        let mut port = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        port.write_all(&[lengths.as_flattened(), &message, data].concat())
    }
}

pub fn receive<T: for<'a> Deserialize<'a>>(port: &mut impl Read) -> io::Result<(T, Vec<u8>)> {
    let mut lengths = [[0; 4]; 2];
    port.read_exact(lengths.as_flattened_mut())?;
    let [message, data] = lengths.map(|length| {
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        port.read_exact(&mut bytes).map(|()| bytes)
    });
    Ok((serde_json::from_slice(&message?)?, data?))
}
