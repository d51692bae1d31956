//! An ordinary user with a scratch home, who cannot change the machine even if the tests are root.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use qedr_emu_api::Stats;
use qedr_tests::release_directory;
use tempfile::TempDir;

const NOBODY: u32 = 65534;
/// Each character here separates entries in `LD_PRELOAD` or `RDMAV_DRIVERS`.
pub const AWKWARD: &str = "my tools: a;b";

pub struct User {
    home: TempDir,
    /// Where the command is.
    pub bin: PathBuf,
    pub environment: Vec<(&'static str, PathBuf)>,
}

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl User {
    pub fn with_nothing_installed() -> Self {
        let home = TempDir::new_in("/tmp").unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
        let user = Self { bin: home.path().join(AWKWARD), home, environment: Vec::new() };
        // `doctor` examines the middleware on PATH, and what this machine has must not matter.
        let script = "mkdir tmp programs; cd programs; cp -sPn /usr/bin/* /usr/sbin/* .
                      rm -f mpirun mpiexec ucx_info fi_info";
        run(user.command("/bin/sh").env("PATH", "/usr/bin:/bin").args(["-c", script])).succeeded();
        user
    }

    /// With a copy of the release build.
    pub fn new() -> Self {
        let user = Self::with_nothing_installed();
        for name in ["qedr-rs", "libqedr_rs.so", "libqedr_emu.so"] {
            install(&release_directory().join(name), &user.bin);
        }
        user
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", self.path("programs"));
        command.env("HOME", self.home.path()).env("TMPDIR", self.path("tmp"));
        command.envs(self.environment.iter().cloned()).current_dir(&self.home).stdin(Stdio::null());
        if self.home.path().metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Runs a script, in which `$QEDR_RS` is the command.
    pub fn shell(&self, script: &str) -> Ran {
        let mut command = self.command("timeout");
        run(command.args(["120", "sh", "-ec", script]).env("QEDR_RS", self.bin.join("qedr-rs")))
    }

    /// As [`Self::shell`], but as root, who can become this user again with `$DROP`.
    pub fn root_shell(&self, script: &str) -> Ran {
        let owner = self.home.path().metadata().unwrap().uid();
        let id = if owner == 0 { NOBODY } else { owner };
        let mut command = Command::new(if owner == 0 { "env" } else { "sudo" });
        command.args(["env", "-i", "PATH=/usr/bin:/bin:/usr/sbin:/sbin", "HOME=/root"]);
        command.arg(format!("DROP=setpriv --reuid {id} --regid {id} --clear-groups"));
        command.arg(format!("QEDR_RS={}", self.bin.join("qedr-rs").display()));
        command.args(["timeout", "120", "sh", "-ec", script]);
        run(command.current_dir(&self.home).stdin(Stdio::null()))
    }

    /// Runs the command, with arguments as a shell reads them.
    pub fn qedr_rs(&self, arguments: &str) -> Ran {
        self.shell(&format!("exec \"$QEDR_RS\" {arguments}"))
    }

    /// Runs both ends of `ibv_rc_pingpong` in one run, each started through `wrapper`.
    pub fn ping_pong(&self, wrapper: &str) -> Stats {
        let both = ping_pong_script(wrapper);
        self.qedr_rs(&format!("run --emulate --nics 2 --stats stats.json sh -ec '{both}'"))
            .succeeded();
        serde_json::from_slice(&fs::read(self.path("stats.json")).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn assert_no_temporary_file(&self) {
        let left: Vec<_> = fs::read_dir(self.path("tmp")).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
}

/// 200 sends between `qedr0` and `qedr1`, in a script that has no single quote of its own.
pub fn ping_pong_script(wrapper: &str) -> String {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let end = format!("{wrapper} ibv_rc_pingpong -g ${{GID:-0}} -s 64 -n 100 -c -p {port}");
    let is_listening = format!("grep -qs \":{port:04X} 0*:0000 0A\" /proc/net/tcp /proc/net/tcp6");
    format!(
        "{end} -d qedr0 & until {is_listening}; do kill -0 $!; sleep 0.05; done
         {end} -d qedr1 127.0.0.1; wait $!"
    )
}

/// Copies in another process: if ours wrote it, a concurrent fork could keep the file busy.
pub fn install(file: &Path, directory: &Path) {
    run(Command::new("install").arg("-D").arg(file).arg("-t").arg(directory)).succeeded();
}

pub fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

#[track_caller]
pub fn wait_until(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Self { code: output.status.code(), stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0)
    }

    #[track_caller]
    pub fn printed(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Asserts the exit code, and that the only output is one line that holds `text`.
    #[track_caller]
    pub fn refused(self, code: i32, text: &str) {
        let is_one_line = self.stdout.is_empty() && self.stderr.lines().count() == 1;
        assert!(is_one_line && self.stderr.contains(text), "expected {text:?} alone: {self:#?}");
        self.exited(code);
    }
}
