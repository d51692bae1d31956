//! Building the C files in `programs/c/`.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::artefacts::target_directory;

/// Runs a command that must succeed, and gives its output.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|said| String::from_utf8_lossy(said));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    String::from_utf8(output.stdout).expect("the output is text")
}

/// A program or library, which is deleted when this is dropped.
pub struct Built {
    pub path: String,
    _directory: TempDir,
}

pub fn compile(source: &str, options: &[&str]) -> Built {
    let directory = scratch_directory();
    let path = directory.path().join(Path::new(source).file_stem().expect("it names a file"));
    build(Command::new("cc"), source, &path, options);
    Built { path: path.to_str().expect("the path is text").into(), _directory: directory }
}

/// Builds `target/tmp/NAME`, which stays, so that tests can share it. Gives its path.
pub fn compile_as(name: &str, compiler: Command, source: &str, options: &[&str]) -> String {
    let directory = scratch_directory();
    let (new, path) = (directory.path().join(name), directory.path().with_file_name(name));
    build(compiler, source, &new, options);
    // A test in another process may be running the last build.
    std::fs::rename(new, &path).expect("the program can be moved");
    path.to_str().expect("the path is text").into()
}

fn scratch_directory() -> TempDir {
    TempDir::new_in(target_directory().join("tmp")).expect("a temporary directory")
}

fn build(mut compiler: Command, source: &str, path: &Path, options: &[&str]) {
    compiler.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/c"));
    compiler.args(["-Wall", "-Wextra", "-Werror", source, "-o"]).arg(path).args(options);
    output_of(&mut compiler);
}
