//! The two providers that a test can run on.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    Ours,
    Stock,
}

impl Provider {
    pub const BOTH: [Self; 2] = [Self::Ours, Self::Stock];
}
