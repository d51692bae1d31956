//! Starting and stopping `qedr-rs run --emulate`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::artefacts::release_directory;
use crate::outcome::Outcome;
use crate::provider::Provider;
use crate::stock;

/// The provider's settings, which must not leak in from the developer's shell.
const SETTINGS: [&str; 8] = [
    "QEDR_RS_DOORBELLS",
    "QEDR_RS_DPM",
    "QEDR_RS_INLINE",
    "QEDR_RS_STATS",
    "QEDR_RS_STATS_DIR",
    "RDMAV_DRIVERS",
    "VERBS_LOG_FILE",
    "VERBS_LOG_LEVEL",
];

/// Every value of `--quirk`.
pub const QUIRKS: [&str; 5] = [
    "one-window",
    "rq-doorbell-per-receive",
    "eager-cq-overflow",
    "exact-cq-arming",
    "no-self-flush",
];

/// A random loopback address, so that tests can run side by side.
pub fn unique_address() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

/// The settings of a run: by default one RoCE NIC and two minutes.
#[derive(Clone, Debug)]
pub struct Emulated {
    provider: Provider,
    nics: usize,
    flags: Vec<OsString>,
    tool: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    limit: Duration,
    records: bool,
}

/// A run in progress. Dropping it kills all its processes.
pub struct Running {
    child: Child,
    addresses: Vec<Ipv4Addr>,
    provider: Provider,
    description: String,
    scratch: TempDir,
}

impl Emulated {
    pub fn new(provider: Provider) -> Self {
        let limit = Duration::from_secs(120);
        Self {
            provider,
            nics: 1,
            flags: vec![],
            tool: vec![],
            environment: vec![],
            limit,
            records: false,
        }
    }

    pub fn ours() -> Self {
        Self::new(Provider::Ours)
    }

    pub fn stock() -> Self {
        Self::new(Provider::Stock)
    }

    #[must_use]
    pub fn nics(self, nics: usize) -> Self {
        Self { nics, ..self }
    }

    /// Adds options of `qedr-rs run`.
    #[must_use]
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    /// Starts the program through another, such as Valgrind.
    #[must_use]
    pub fn under(self, tool: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self { tool: tool.into_iter().map(|word| word.as_ref().to_owned()).collect(), ..self }
    }

    #[must_use]
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// How long the run may last, from its start.
    #[must_use]
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Fills [`Outcome::records`].
    #[must_use]
    pub fn recorded(self) -> Self {
        Self { records: true, ..self }
    }

    /// Runs a program, given with its arguments, to its end.
    pub fn run(&self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome {
        self.spawn(command).wait()
    }

    /// Starts a program, given with its arguments.
    pub fn spawn(&self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Running {
        let scratch = TempDir::new().expect("a temporary directory");
        let output = |name| File::create(scratch.path().join(name)).expect("an output file");
        let addresses: Vec<_> = (0..self.nics).map(|_| unique_address()).collect();

        // timeout(1) ends the whole process group, even if this test is interrupted first.
        let mut run = Command::new("timeout");
        run.args(["--kill-after=5", &self.limit.as_secs_f64().to_string()]);
        run.arg(release_directory().join("qedr-rs")).args(["run", "--emulate"]);
        run.args((self.provider == Provider::Stock).then_some("--stock"));
        let list: Vec<_> = addresses.iter().map(Ipv4Addr::to_string).collect();
        run.args(["--addr", &list.join(",")]);
        run.arg("--stats").arg(scratch.path().join("stats"));
        if self.records {
            run.arg("--record").arg(scratch.path().join("record"));
        }
        run.args(&self.flags).arg("--").args(&self.tool).args(command);
        for name in SETTINGS {
            run.env_remove(name);
        }
        // libfabric loads PSM, which would turn a crash into an exit and a file of its own.
        run.env("IPATH_NO_BACKTRACE", "1").env("HFI_NO_BACKTRACE", "1");
        run.current_dir(&scratch);
        run.env("TMPDIR", scratch.path()).envs(self.environment.iter().cloned());
        run.stdin(Stdio::null()).stdout(output("stdout")).stderr(output("stderr"));
        let child = run.process_group(0).spawn().expect("timeout(1) starts");
        let arguments: Vec<_> = run.get_args().skip(1).collect();
        let description = format!("{arguments:?} with {:?}", self.environment);
        Running { child, addresses, provider: self.provider, description, scratch }
    }
}

impl Running {
    /// The address of the first NIC.
    pub fn address(&self) -> Ipv4Addr {
        self.addresses[0]
    }

    /// What the program has flushed so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What the program has flushed so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the run is our child").is_some()
    }

    pub fn has_succeeded(&mut self) -> bool {
        self.child.try_wait().expect("the run is our child").is_some_and(|status| status.success())
    }

    /// Sends a signal to every process of the run. After SIGKILL there are no stats.
    #[allow(unsafe_code)]
    pub fn signal(&mut self, signal: i32) {
        if !self.has_ended() {
            // SAFETY: no memory is involved, and the group's id is ours until its leader is reaped.
            unsafe { libc::killpg(self.child.id() as libc::pid_t, signal) };
        }
    }

    /// Waits for the end of the run, which its time limit brings at the latest.
    pub fn wait(mut self) -> Outcome {
        let status = self.child.wait().expect("the run is our child");
        let stats = self.read("stats");
        let parse_record = |line| serde_json::from_str(line).expect("a line of --record");
        Outcome {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
            stats: match stats.as_str() {
                "" => Default::default(),
                json => serde_json::from_str(json).expect("the file of --stats"),
            },
            records: self.read("record").lines().map(parse_record).collect(),
            returned: None,
            provider: self.provider,
            description: self.description.clone(),
        }
    }

    /// Empty if the run did not write the file.
    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.scratch.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        let status = self.child.wait().expect("the run is our child");
        if self.provider == Provider::Stock {
            stock::note_ending(&self.description, status, &self.stderr());
        }
    }
}
