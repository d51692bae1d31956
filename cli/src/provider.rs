//! The two providers that can serve a FastLinQ.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::libraries::PROVIDER;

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
}

impl fmt::Display for Provider {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Ours => "qedr-rs",
            Self::Stock => "the stock provider",
        })
    }
}
