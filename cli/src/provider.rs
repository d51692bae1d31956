//! The two providers that can serve a FastLinQ.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::libraries::{PROVIDER, PROVIDER_STEM};

/// The lists of providers that libibverbs tries first. It reads the second only if the first is unset.
pub const DRIVER_VARIABLES: [&str; 2] = ["RDMAV_DRIVERS", "IBV_DRIVERS"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    Ours,
    Stock,
}

impl Provider {
    /// Whose `library` is, given with links resolved.
    pub fn of(library: &Path) -> Self {
        if library.ends_with(PROVIDER.file_name) { Self::Ours } else { Self::Stock }
    }

    /// The one that gets a FastLinQ, if `list`, from one of the [`DRIVER_VARIABLES`], names either.
    pub fn first_in(list: &str) -> Option<Self> {
        list.split([':', ';']).find_map(|driver| match Path::new(driver).file_name()?.to_str()? {
            "qedr" | "libqedr" => Some(Self::Stock),
            name => (name == PROVIDER_STEM).then_some(Self::Ours),
        })
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Ours => "qedr-rs",
            Self::Stock => "the stock provider",
        })
    }
}
