//! Reading the guest's kernel log.

/// How the reports of an oops, a warning and their like begin.
const ALARMS: [&str; 7] = [
    "------------[ cut here ]",
    "WARNING: ",
    "BUG: ",
    "Oops",
    "general protection fault",
    "kernel BUG at ",
    "Kernel panic",
];
const LINES_BEFORE: usize = 2;
const LINES_SHOWN: usize = 100;

/// The log from just before its first alarm, if it has one.
pub fn trouble(log: &str) -> Option<String> {
    let first = log.lines().position(|line| ALARMS.iter().any(|alarm| line.starts_with(alarm)))?;
    let report = log.lines().skip(first.saturating_sub(LINES_BEFORE)).take(LINES_SHOWN);
    Some(report.collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
#[test]
fn only_the_kernels_own_faults_are_trouble() {
    let harmless =
        "[qedr_modify_qp:2504]modify qp: invalid\r\ntraps: a[7] general protection fault\r\n";
    assert_eq!(trouble(harmless), None);
    let log = format!("{harmless}BUG: kernel NULL pointer dereference\r\nRIP: 0010:qedr\r\n");
    assert!(
        trouble(&log).unwrap().ends_with("BUG: kernel NULL pointer dereference\nRIP: 0010:qedr")
    );
}
