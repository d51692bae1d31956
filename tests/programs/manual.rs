//! The commands that open pages of the manual work as pasted.

use std::process::Command;
use std::{env, fs};

use qedr_tests::compile::output_of;
use qedr_tests::{release_directory, workspace_root};
use tempfile::TempDir;

/// The shell commands of a page, block by block.
pub fn blocks(page: &str) -> Vec<String> {
    let text = fs::read_to_string(workspace_root().join("docs").join(page)).unwrap();
    text.split("```").filter_map(|block| Some(block.strip_prefix("sh\n")?.into())).collect()
}

/// Runs the first block of a page in an empty directory, and gives its output.
pub fn paste(page: &str, environment: &[(&str, &str)]) -> String {
    let block = &blocks(page)[0];
    let path = env::var_os("PATH").unwrap_or_default();
    let path = [release_directory().into()].into_iter().chain(env::split_paths(&path));
    let scratch = TempDir::new().unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["120", "sh", "-ec", block]).current_dir(&scratch).envs(environment.iter().copied());
    output_of(shell.env("PATH", env::join_paths(path).unwrap()))
}

#[test]
fn testing_your_own_program() {
    assert!(paste("developing.md", &[]).contains("PORT_ACTIVE"));
}
