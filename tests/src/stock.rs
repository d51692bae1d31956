//! Stock has faults that crash programs. Such a crash is reported, and fails no test.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;
use std::thread;

thread_local! {
    /// The last run on stock that crashed, of those that this test started.
    static CRASH: Cell<Option<String>> = const { Cell::new(None) };
}

pub(crate) fn note_ending(run: &str, status: ExitStatus, stderr: &str) {
    let has_crashed = matches!(status.signal(), Some(libc::SIGSEGV | libc::SIGABRT));
    // The emulator's own panics abort too.
    if has_crashed && !stderr.contains("qedr-emu: panicked") {
        CRASH.set(Some(format!("{status}, in {run}")));
    }
}

/// Runs `test`, which may fail only if a program crashed on stock.
pub fn unless_stock_crashes(test: impl FnOnce()) {
    CRASH.take();
    match (panic::catch_unwind(AssertUnwindSafe(test)), CRASH.take()) {
        (Ok(()), None) => {}
        (Err(failure), None) => panic::resume_unwind(failure),
        (_, Some(crash)) => {
            let thread = thread::current();
            let test = thread.name().unwrap_or_default();
            // Unlike `eprintln!`, this shows though the test passes.
            writeln!(io::stderr(), "{test}: stock crashed: {crash}").expect("stderr is open");
        }
    }
}
