//! The files of `/dev/infiniband`.

use std::os::fd::RawFd;

use nix::Result;
use nix::errno::Errno;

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
    /// The one with this file name. Gives `None` outside a run.
    pub fn named(name: &str) -> Option<Self> {
        let nics = crate::run::config()?.addresses.len();
        Some(match name.strip_prefix("uverbs").and_then(|number| number.parse().ok()) {
            Some(nic) if nic < nics => Self::Verbs { nic },
            None if name == "rdma_cm" => Self::ConnectionManager,
            _ => Self::Missing,
        })
    }

    pub fn open(self) -> Result<RawFd> {
        match self {
            Self::Verbs { nic } => kernel::open(nic),
            Self::ConnectionManager => cm::open(),
            Self::Missing => Err(Errno::ENOENT),
        }
    }
}
