//! Building the programs in `c/`.

use std::path::Path;
use std::process::Command;

use tempfile::{NamedTempFile, TempPath};

/// The program is deleted when its path is dropped.
pub fn compile(source: &str) -> TempPath {
    let program = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
    let mut compiler = Command::new("cc");
    compiler.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("verbs/c").join(source));
    compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-libverbs", "-ldl", "-o"]);
    let output = compiler.arg(&program).output().expect("cc starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    program
}
