//! Gives gdb and Valgrind the options that they need here, whatever script or wrapper starts them.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::process::complain;

/// A doorbell is no reason to stop.
const GDB: &[&str] = &["-iex", "handle SIGBUS nostop noprint pass"];
const VALGRIND: &[&str] = &[
    // A doorbell store is decoded from the registers at its fault.
    "--px-default=allregs-at-mem-access",
    // Callgrind, Massif and others have a lower default for code in libraries.
    "--px-file-backed=allregs-at-mem-access",
    // Otherwise a store at the target of a jump faults with the jump's address.
    "--vex-guest-chase=no",
    // A thread that polls a CQ must let the NIC's thread run.
    "--fair-sched=try",
];

fn options_for(program: &Path) -> Option<&'static [&'static str]> {
    match program.file_name()?.to_str()? {
        "gdb" | "gdb-multiarch" | "cuda-gdb" => Some(GDB),
        // As conda's is called.
        name if name.ends_with("-linux-gnu-gdb") => Some(GDB),
        // Debian's `valgrind` is a script that runs the second.
        "valgrind" | "valgrind.bin" => Some(VALGRIND),
        _ => None,
    }
}

/// If this process is such a tool, starts it again with our options ahead of the user's.
pub fn restart_with_options() {
    let Ok(program) = env::current_exe() else { return };
    let Some(options) = options_for(&program) else { return };
    let arguments: Vec<OsString> = env::args_os().collect();
    let Some((name, theirs)) = arguments.split_first() else { return };
    if theirs.get(..options.len()).is_none_or(|first| first != options) {
        let error = Command::new(&program).arg0(name).args(options).args(theirs).exec();
        complain(format_args!("give {} the options {options:?}: {error}", program.display()));
    }
}
