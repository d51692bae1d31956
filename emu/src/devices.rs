//! The files of `/dev/infiniband`.

use std::ffi::CStr;
use std::os::fd::RawFd;

use nix::Result;
use nix::errno::Errno;

use crate::process::signals;
use crate::{cm, kernel};

pub enum Device {
    Verbs {
        nic: usize,
    },
    ConnectionManager,
    /// Hides any real device.
    Missing,
}

impl Device {
    /// Gives `None` for a path that is none of the emulator's business.
    pub fn at(path: &CStr) -> Option<Self> {
        let name = path.to_str().ok()?.strip_prefix("/dev/infiniband/")?;
        let nics = crate::config()?.addresses.len();
        Some(match name.strip_prefix("uverbs").and_then(|number| number.parse().ok()) {
            Some(nic) if nic < nics => Self::Verbs { nic },
            None if name == "rdma_cm" => Self::ConnectionManager,
            _ => Self::Missing,
        })
    }

    pub fn open(self) -> Result<RawFd> {
        signals::take_over_faults();
        match self {
            Self::Verbs { nic } => kernel::open(nic),
            Self::ConnectionManager => cm::open(),
            Self::Missing => Err(Errno::ENOENT),
        }
    }
}
