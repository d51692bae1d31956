//! Starting `qedr-rs run --vm`, and running part of a test inside it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fmt, fs, thread};

use qedr_emu_api::{Record, Stats};
use qedr_tests::{Provider, release_directory};
use tempfile::TempDir;

use crate::user::User;

/// Generous, as the guest is slow and the machine may be busy.
pub const LIMIT_SECONDS: &str = "900";
/// A name that Kbuild cannot take.
pub const CACHE: &str = "it's my cache";
/// The exit code of timeout(1) when the limit is reached.
const TIMED_OUT: i32 = 124;

pub struct Guest {
    provider: Provider,
    pub command: Command,
    scratch: TempDir,
}

/// Displays as a full report, for failure messages.
#[must_use]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub stats: Stats,
    pub records: Vec<Record>,
    provider: Provider,
}

/// Defines a test on each provider for each function of a [`Provider`].
macro_rules! on_both_providers {
    ($($name:ident),*) => {$(
        mod $name {
            #[test]
            #[ignore = "needs `cargo xtask test --vm`"]
            fn ours() {
                super::$name(qedr_tests::Provider::Ours);
            }

            #[test]
            #[ignore = "needs `cargo xtask test --vm`"]
            fn stock() {
                super::$name(qedr_tests::Provider::Stock);
            }
        }
    )*};
}
pub(crate) use on_both_providers;

/// Whether this is the second run of a test, which [`Guest::repeat_test`] started.
pub fn is_inside() -> bool {
    env::var_os("QEDR_RS_VM").is_some()
}

/// Gives a user what `cargo xtask kernel` unpacked, which they may be unable to read where it is.
pub fn with_kernel(mut user: User) -> User {
    user.environment.push(("XDG_CACHE_HOME", user.path(CACHE)));
    let kernel = qedr_module::Kernel::find().unwrap().root;
    if kernel != Path::new("/") {
        user.shell(r#"mkdir -p "$XDG_CACHE_HOME/qedr-rs/kernels""#).succeeded();
        let kernels = user.path(CACHE).join("qedr-rs/kernels");
        let copy = |how| Command::new("cp").arg(how).arg(&kernel).arg(&kernels).output().unwrap();
        assert!(["-al", "-a"].into_iter().any(|how| copy(how).status.success()));
    }
    user
}

impl Guest {
    /// `flags` are options of `qedr-rs run`, separated by spaces.
    pub fn new(provider: Provider, flags: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", LIMIT_SECONDS]).arg(release_directory().join("qedr-rs"));
        command.args(["run", "--vm"]).args((provider == Provider::Stock).then_some("--stock"));
        for name in ["stats", "record"] {
            command.arg(format!("--{name}")).arg(scratch.path().join(name));
        }
        command.args(flags.split_whitespace()).stdin(Stdio::null());
        // The developer's settings must not leak in.
        let is_setting = |name: &str| name.starts_with("QEDR_RS_") || name == "RDMAV_DRIVERS";
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting)) {
            command.env_remove(name);
        }
        Self { provider, command, scratch }
    }

    /// A place for a file, which lasts as long as this does.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn run(&mut self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome {
        let output = self.command.arg("--").args(command).output().expect("timeout(1) starts");
        let read = |name| fs::read_to_string(self.path(name)).unwrap_or_default();
        Outcome {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            stats: serde_json::from_str(&read("stats")).unwrap_or_default(),
            records: read("record")
                .lines()
                .map(|line| serde_json::from_str(line).unwrap())
                .collect(),
            provider: self.provider,
        }
    }

    /// Runs the current test again in the guest, with a value that it can read from [`argument`].
    pub fn repeat_test(&mut self, argument: &str) -> Outcome {
        let (program, thread) = (env::current_exe().unwrap(), thread::current());
        let test = thread.name().expect("the test runner names each thread after its test");
        self.command.env(ARGUMENT, argument);
        let arguments = ["--exact", test, "--ignored", "--nocapture"].map(OsStr::new);
        let outcome = self.run([program.as_os_str()].into_iter().chain(arguments)).passed();
        assert!(outcome.stdout.contains("1 passed"), "the test did not run\n{outcome}");
        outcome
    }
}

const ARGUMENT: &str = "QEDR_TESTS_ARGUMENT";

pub fn argument() -> String {
    env::var(ARGUMENT).expect("the host gave one")
}

impl Outcome {
    /// As [`Self::ended_cleanly`], and that the command succeeded.
    #[track_caller]
    pub fn passed(self) -> Self {
        assert!(self.status.success(), "the run failed\n{self}");
        self.ended_cleanly()
    }

    /// Asserts that the run ended in time, on the chosen provider, with no violation.
    #[track_caller]
    pub fn ended_cleanly(self) -> Self {
        assert_ne!(self.status.code(), Some(TIMED_OUT), "the run reached its time limit\n{self}");
        let library = match self.provider {
            Provider::Ours => "/libqedr_rs.so",
            Provider::Stock => "/libqedr-rdmav",
        };
        let is_served = self.stats.provider.as_ref().is_some_and(|path| path.contains(library));
        assert!(is_served, "the wrong provider served\n{self}");
        assert!(self.stats.counters.violations.is_empty(), "the NIC saw violations\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}\n{:?}", self.status, self.stats)?;
        write!(out, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}
