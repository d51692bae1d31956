//! What a run left behind, and the checks that every run must pass.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use qedr_emu_api::{Record, Stats};

use crate::provider::Provider;

/// The exit code of timeout(1) when the limit is reached.
const TIMED_OUT: i32 = 124;

/// Displays as a full report, for failure messages.
#[must_use]
pub struct Outcome<T = ()> {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub stats: Stats,
    pub records: Vec<Record>,
    /// What a [`crate::Body`] returned.
    pub returned: Option<T>,
    pub(crate) provider: Provider,
    pub(crate) description: String,
}

impl<T> Outcome<T> {
    pub fn timed_out(&self) -> bool {
        self.status.code() == Some(TIMED_OUT)
    }

    /// The signal that killed the program.
    pub fn signal(&self) -> Option<i32> {
        self.status.signal()
    }

    /// The provider whose library served the device, if a device was opened.
    pub fn served_by(&self) -> Option<Provider> {
        match Path::new(self.stats.provider.as_ref()?).file_name()?.to_str()? {
            "libqedr_rs.so" => Some(Provider::Ours),
            name => name.starts_with("libqedr-rdmav").then_some(Provider::Stock),
        }
    }

    /// Asserts that the run ended in time, on the chosen provider, with no violation.
    #[track_caller]
    pub fn ended_cleanly(self) -> Self {
        assert!(!self.timed_out(), "the run reached its time limit\n{self}");
        assert_eq!(self.served_by(), Some(self.provider), "the wrong provider served\n{self}");
        assert!(self.stats.counters.violations.is_empty(), "the NIC saw violations\n{self}");
        self
    }

    /// As [`Outcome::ended_cleanly`], and that the program succeeded.
    #[track_caller]
    pub fn passed(self) -> Self {
        assert!(self.status.success() || self.timed_out(), "the program failed\n{self}");
        self.ended_cleanly()
    }

    /// As [`Outcome::passed`], giving what the body returned.
    #[track_caller]
    pub fn value(self) -> T {
        self.passed().returned.expect("the run was of a body")
    }

    pub(crate) fn returning<U>(self, returned: Option<U>) -> Outcome<U> {
        let Self { status, stdout, stderr, stats, records, provider, description, .. } = self;
        Outcome { status, stdout, stderr, stats, records, returned, provider, description }
    }
}

impl<T> fmt::Display for Outcome<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}\n{}\n{:?}", self.description, self.status, self.stats)?;
        write!(out, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}
