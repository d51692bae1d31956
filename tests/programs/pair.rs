//! A server and its client, each on an emulated NIC of its own.
//!
//! In a command line, `PORT` stands for a free TCP port and `SERVER` for the server's address.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use qedr_emu_api::Counters;
use qedr_tests::{Emulated, Outcome, Running};

/// Most of these programs spin, so a second pair would only slow the first.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A server that is ready for its client.
pub struct Server {
    pub run: Running,
    port: u16,
    _turn: MutexGuard<'static, ()>,
}

/// Both ends, after they passed.
pub struct Pair {
    pub server: Outcome,
    pub client: Outcome,
}

/// Not an ephemeral port, which any connection could take before the server does.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
    ports.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).expect("endless")
}

fn has_row(table: &str, matches: impl Fn(&[&str]) -> bool) -> bool {
    let rows = fs::read(format!("/proc/net/{table}")).unwrap_or_default();
    let rows = String::from_utf8_lossy(&rows);
    rows.lines().any(|row| matches(&row.split_whitespace().collect::<Vec<_>>()))
}

/// These servers take only one connection, so it will not do to try one.
pub fn listens_on_tcp(port: u16) -> bool {
    let port = format!(":{port:04X}");
    let listens = |row: &[&str]| matches!(row, [_, at, _, "0A", ..] if at.ends_with(&port));
    has_row("tcp", listens) || has_row("tcp6", listens)
}

fn listens_on_cm(nic: Ipv4Addr) -> bool {
    let name = format!("@qedr-emu/cm/{nic}/");
    has_row("unix", |row| matches!(row, [_, _, _, "00010000", .., at] if at.starts_with(&name)))
}

/// The run's time limit bounds the wait.
#[track_caller]
pub fn wait_until(run: &mut Running, done: impl Fn(&Running) -> bool) {
    while !done(run) {
        assert!(!run.has_ended(), "the program ended early\n{}{}", run.stdout(), run.stderr());
        sleep(Duration::from_millis(5));
    }
}

fn words(line: &str, port: u16) -> Vec<String> {
    line.split_whitespace().map(|word| word.replace("PORT", &port.to_string())).collect()
}

impl Server {
    #[track_caller]
    pub fn start(emulated: &Emulated, line: &str) -> Self {
        let turn = take_turn();
        let port = free_port();
        let mut run = emulated.spawn(words(line, port));
        // A server that meets its client by TCP may listen on the CM before it is ready.
        let by_tcp = line.contains("PORT");
        wait_until(&mut run, |run| match by_tcp {
            true => listens_on_tcp(port),
            false => listens_on_cm(run.address()),
        });
        Self { run, port, _turn: turn }
    }

    pub fn start_client(&self, emulated: &Emulated, line: &str) -> Running {
        emulated.spawn(words(&line.replace("SERVER", &self.run.address().to_string()), self.port))
    }

    /// Runs the client, and asserts that both ends pass.
    #[track_caller]
    pub fn serve(self, emulated: &Emulated, line: &str) -> Pair {
        let client = self.start_client(emulated, line).wait();
        self.finish(client)
    }

    /// Asserts that both ends pass.
    #[track_caller]
    pub fn finish(self, client: Outcome) -> Pair {
        let server_said = format!("--- server\n{}{}", self.run.stdout(), self.run.stderr());
        assert!(client.status.success(), "the client failed\n{client}{server_said}");
        Pair { client: client.passed(), server: self.run.wait().passed() }
    }
}

impl Pair {
    /// The client's command is the server's, followed by `client_adds`.
    #[track_caller]
    pub fn run(emulated: &Emulated, line: &str, client_adds: &str) -> Self {
        Server::start(emulated, line).serve(emulated, &format!("{line} {client_adds}"))
    }

    pub fn ends(&self) -> [&Outcome; 2] {
        [&self.server, &self.client]
    }

    /// Prints how many of both ends' sends went by EDPM, and asserts that it is `percent` or more.
    #[track_caller]
    pub fn assert_edpm_share(&self, program: &str, least_sends: u64, percent: u64) {
        let counts = self.ends().map(|end| end.stats.counters.clone());
        assert_edpm_share(program, &counts, least_sends, percent);
    }

    pub fn sent(&self) -> &Counters {
        &self.client.stats.counters
    }
}

/// As [`Pair::assert_edpm_share`], for any number of NICs.
#[track_caller]
pub fn assert_edpm_share(program: &str, nics: &[Counters], least_sends: u64, percent: u64) {
    let edpm: u64 = nics.iter().map(|nic| nic.edpm).sum();
    let sends: u64 = nics.iter().map(|nic| nic.send_wqes).sum();
    println!("{program}: {edpm} of {sends} sends by EDPM");
    assert!(sends >= least_sends && edpm * 100 >= sends * percent, "{nics:#?}");
}

/// Has commands looked for in `directory` first.
pub fn searching(emulated: Emulated, directory: &Path) -> Emulated {
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([directory.into()].into_iter().chain(env::split_paths(&path)));
    emulated.env("PATH", path.expect("the directory can be on PATH"))
}

#[track_caller]
pub fn assert_says(outcome: &Outcome, text: &str) {
    let said = outcome.stdout.contains(text) || outcome.stderr.contains(text);
    assert!(said, "the program did not say {text:?}\n{outcome}");
}

/// Makes each function, which takes an `&Emulated`, a test of both providers.
macro_rules! on_both_providers {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            #[test]
            fn ours() {
                super::$test(&qedr_tests::Emulated::ours());
            }

            #[test]
            fn stock() {
                qedr_tests::unless_stock_crashes(|| super::$test(&qedr_tests::Emulated::stock()));
            }
        })*
    };
}
pub(crate) use on_both_providers;
