//! The commands that the manual and the man pages show work as pasted, and the help fits its terminal.

use std::collections::{BTreeMap, BTreeSet};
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
    in_shell(&blocks(page)[0], environment)
}

fn in_shell(block: &str, environment: &[(&str, &str)]) -> String {
    let path = env::var_os("PATH").unwrap_or_default();
    let path = [release_directory().into()].into_iter().chain(env::split_paths(&path));
    let scratch = TempDir::new().unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["120", "sh", "-ec", block]).current_dir(&scratch).envs(environment.iter().copied());
    output_of(shell.env("PATH", env::join_paths(path).unwrap()))
}

#[test]
fn testing_your_own_program() {
    for page in ["developing.md", "soft-roce.md"] {
        assert!(paste(page, &[]).contains("PORT_ACTIVE"), "{page}");
    }
}

/// Each man page as `man` shows it, with its file's name. A warning of the formatter's is a failure.
fn man_pages() -> BTreeMap<String, String> {
    let prefix = TempDir::new().unwrap();
    let command = release_directory().join("qedr-rs");
    output_of(Command::new(command).arg("package-files").arg(prefix.path()));
    let show = |file: fs::DirEntry| {
        let mut man = Command::new("man");
        man.args(["--warnings", "--local-file"]).arg(file.path());
        let output = man.env("MANWIDTH", "80").env("LC_ALL", "C.UTF-8").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{file:?}");
        (file.file_name().into_string().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let files = fs::read_dir(prefix.path().join("share/man/man1")).unwrap();
    files.map(Result::unwrap).map(show).collect()
}

#[test]
fn the_man_pages_say_more_than_the_help() {
    let pages = man_pages();
    for name in ["qedr-rs.1", "qedr-rs-run.1", "qedr-rs-enable.1"] {
        for title in ["ENVIRONMENT", "EXIT STATUS", "FILES", "EXAMPLES"] {
            assert!(pages[name].lines().any(|line| line == title), "{name} lacks {title}");
        }
    }
    for term in ["QEDR_RS_DOORBELLS=fast", "QEDR_RS_INLINE=on", "/etc/qedr-rs/passes"] {
        assert!(pages["qedr-rs.1"].contains(term), "{term}");
    }
}

#[test]
fn the_man_pages_examples_work() {
    let pages = man_pages();
    let paragraphs = pages.values().flat_map(|page| page.split("\n\n")).map(str::trim);
    let examples = BTreeSet::from_iter(paragraphs.filter(|text| text.starts_with("$ ")));
    assert!(examples.len() > 10, "{examples:?}");
    let needs_more = |text: &str| ["sudo", "--vm", "--listen"].iter().any(|it| text.contains(it));
    // The status of a plain `doctor` depends on the MPI that this machine has.
    for example in examples.into_iter().filter(|it| !needs_more(it) && *it != "$ qedr-rs doctor") {
        // An outer run stands in for the card. Its own status is no guide, as it fails when an
        // example uses the stock provider.
        let card =
            if example.contains("--emulate") { "" } else { "qedr-rs run --emulate --nics 2" };
        let script = format!(r#"XDG_CACHE_HOME=$PWD {card} bash -ec "$EXAMPLE" 2>&1 || true"#);
        let commands = example.replace("$ ", "") + "\necho the example has ended";
        let printed = in_shell(&script, &[("EXAMPLE", &commands)]);
        assert!(printed.contains("the example has ended"), "{example}\n{printed}");
    }
}

#[test]
fn help_wraps_to_the_terminal() {
    for page in man_pages().keys() {
        let command = page.trim_end_matches(".1").replace("rs-", "rs ");
        for (flag, columns) in [("-h", 80), ("--help", 80), ("-h", 132)] {
            let help = in_shell(&format!("COLUMNS={columns} {command} {flag}"), &[]);
            let long = help.lines().find(|line| line.chars().count() > columns);
            assert_eq!(long, None, "{command} {flag}");
        }
    }
}
