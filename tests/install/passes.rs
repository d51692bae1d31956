//! `enable` tests the card and records its pass. An outer `run --emulate` plays the card.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::enable::{default_provider, give_scratch_system, is_stock, snapshot};
use crate::shim::{self, WRITE_ONLY};
use crate::user::{Ran, User, run};

/// Stands for `/etc/qedr-rs/passes`, in the user's home.
const PASSES: &str = "_etc/qedr-rs/passes";
const MODEL: &str = "1077-8070-reveeee-fw8.59.1.0";
pub const REAL_CARD: &str = "1077-8070-rev2-fw8.59.1.0";

/// Makes these builds of the command or the provider keep passes in the current directory, where
/// the user may write as root may in `/etc`.
pub fn move_passes(directory: &Path, files: &[&str]) {
    let mut patch = Command::new("sed");
    patch.env("LC_ALL", "C").args(["-i", "s|/etc/qed|_etc/qed|g"]);
    run(patch.args(files).current_dir(directory)).succeeded();
}

fn as_owner(mut user: User) -> User {
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    move_passes(&user.bin, &["qedr-rs", "libqedr_rs.so"]);
    user.shell("mkdir _etc").succeeded();
    user
}

fn owner() -> User {
    as_owner(User::new())
}

pub fn give_passes(user: &User, cards: &[&str]) {
    user.shell(&format!("mkdir -p {PASSES}; cd {PASSES}; touch {}", cards.join(" "))).succeeded();
}

pub fn passes(user: &User) -> Vec<String> {
    let entries = fs::read_dir(user.path(PASSES)).into_iter().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.unwrap().file_name().display().to_string()));
    names.sort();
    names
}

/// `card` has options of `run --emulate`, and `command` follows `env`. The run itself objects to
/// the self-test's use of stock, so this gives the command's own status and complaints.
fn on_a_card(user: &User, card: &str, command: &str) -> Ran {
    let run = format!("\"$QEDR_RS\" run --emulate --dpm-windows 4 {card}");
    let keep = r#"sh -c '"$@" 2> stderr; echo $? > status' sh env -u QEDR_RS_DOORBELLS"#;
    let ran = user.shell(&format!("umask 077; rm -f status; exec {run} {keep} {command}"));
    let read = |name| fs::read_to_string(user.path(name)).unwrap_or_else(|_| panic!("{ran:#?}"));
    Ran { code: read("status").trim().parse().ok(), stderr: read("stderr"), stdout: ran.stdout }
}

fn enable(user: &User, card: &str) -> Ran {
    on_a_card(user, card, "\"$QEDR_RS\" enable")
}

/// Whether a program with no settings gets them, by the provider's own word.
#[track_caller]
fn gets_shortcuts(user: &User, card: &str) -> bool {
    let program = "env -u RDMAV_DRIVERS VERBS_LOG_LEVEL=3 ibv_devinfo -d qedr0";
    let log = on_a_card(user, card, program).succeeded().stderr;
    assert!(log.contains("shortcuts o"), "our provider did not serve it: {log}");
    log.contains("shortcuts on")
}

#[test]
fn a_pass_is_recorded_for_every_user_and_disable_removes_it() {
    let user = owner();
    let before = snapshot(&user);
    // The pass is for all programs, so the settings of whoever runs `enable` must not count.
    let settings = "QEDR_RS_DOORBELLS=stock QEDR_RS_DPM=off QEDR_RS_INLINE=on";
    let ran = on_a_card(&user, "--nics 2", &format!("{settings} \"$QEDR_RS\" enable")).succeeded();
    assert!(ran.stderr.contains("Testing every opcode by EDPM (3 of "), "{ran:#?}");
    assert!(!ran.stdout.contains("Not tried"), "{ran:#?}");
    ran.printed("between qedr0 and qedr1").printed("The shortcuts are on for qedr0, qedr1");
    assert_eq!(passes(&user), [MODEL]);
    for (path, mode) in [("..", 0o755), (".", 0o755), (MODEL, 0o644)] {
        let permissions = user.path(PASSES).join(path).metadata().unwrap().permissions();
        assert_eq!(permissions.mode() & 0o777, mode, "{path}");
    }
    assert!(gets_shortcuts(&user, ""));
    assert!(!gets_shortcuts(&user, "--iwarp"));

    user.qedr_rs("disable").succeeded().printed("Removed the passes");
    assert!(snapshot(&user) == before && !user.path("_etc/qedr-rs").exists());
    user.assert_no_temporary_file();
}

#[test]
fn a_pass_counts_only_for_its_own_card_and_firmware() {
    let user = owner();
    user.qedr_rs("enable").succeeded().printed("There is no card to test, so no pass");
    assert_eq!(passes(&user), [""; 0]);
    give_passes(
        &user,
        &[REAL_CARD, "1077-8070-reveeee-fw8.42.2.0", "1077-1644-reveeee-fw8.59.1.0"],
    );
    assert!(!gets_shortcuts(&user, ""));
    give_passes(&user, &[MODEL]);
    assert!(gets_shortcuts(&user, ""));
}

#[test]
fn one_port_or_two_that_do_not_meet_are_tested_in_loopback() {
    for card in ["--nics 1", "--nics 2 --die-after 0"] {
        let user = owner();
        let ran = enable(&user, card).succeeded().printed("in loopback on qedr0");
        ran.printed("Not tried: edpm.").printed("The shortcuts are on for qedr0");
        assert_eq!(passes(&user), [MODEL], "{card}");
    }
}

#[test]
fn the_devices_can_be_named() {
    let user = owner();
    let with =
        |names| on_a_card(&user, "--nics 3", &format!("\"$QEDR_RS\" enable --device {names}"));
    let before = snapshot(&user);
    with("mlx5_0").refused(1, "mlx5_0 is not among the FastLinQ devices");
    with("qedr0,qedr1,qedr2").refused(1, "one name or two");
    user.qedr_rs("enable --device qedr0").refused(1, "no FastLinQ RDMA device");
    assert!(snapshot(&user) == before);
    let ran = with("'qedr2, qedr0'").succeeded().printed("between qedr2 and qedr0");
    ran.printed("The shortcuts are on for qedr0, qedr1, qedr2");
}

#[test]
fn a_card_whose_shortcuts_fail_loses_its_own_pass_and_is_enabled_without_them() {
    let user = owner();
    give_passes(&user, &[MODEL, REAL_CARD]);
    let ran = enable(&user, "--quirk eager-cq-overflow").succeeded().printed("FAILED: full-cq");
    ran.printed("The shortcuts are off for qedr0, because they failed").printed("selftest --json");
    assert_eq!(passes(&user), [REAL_CARD]);
    assert!(!gets_shortcuts(&user, ""));
}

#[test]
fn a_failure_at_what_stock_cannot_do_does_not_stop_it() {
    let user = owner();
    let ran = on_a_card(&user, "--quirk no-self-flush", "\"$QEDR_RS\" enable --timeout 2");
    assert!(!ran.stdout.contains("fault is ours"), "{ran:#?}");
    ran.succeeded().printed("Stock cannot flush").printed("off for qedr0, because a check failed");
    assert!(!gets_shortcuts(&user, ""));
}

#[test]
fn a_card_that_cannot_be_tested_is_enabled_without_the_shortcuts() {
    let cases = [
        ("", "--iwarp", "cannot run on iWARP. To try them"),
        ("port-down", WRITE_ONLY, "no port has a link to test. When `qedr-rs doctor`"),
        ("", "--kernel no-gids", "no kind of GID in common"),
        ("", "--die-after 0", "no SEND got through. When `qedr-rs doctor`"),
        ("", "--kernel no-dpm", "could not try them all. Mend"),
    ];
    for (change, card, why) in cases {
        let user = as_owner(shim::user_with(change));
        enable(&user, card).succeeded().printed("The shortcuts are off for qedr0").printed(why);
        assert!(!gets_shortcuts(&user, "") && passes(&user).is_empty(), "{card}");
    }
}

#[test]
fn a_link_that_is_down_takes_no_pass_away() {
    let user = as_owner(shim::user_with("port-down"));
    give_passes(&user, &[MODEL]);
    enable(&user, WRITE_ONLY).succeeded().printed("stay on for qedr0 by an earlier pass");
    assert!(gets_shortcuts(&user, ""));
}

#[test]
fn nothing_changes_if_we_fail_with_stock_s_doorbells_where_stock_passes() {
    let cases = [
        ("always-crash-at-srq", "", "FAILED: srq-lists"),
        ("crash-at-srq-without-shortcuts", "--quirk eager-cq-overflow", "FAILED: srq-lists"),
        ("crash-at-qp", "", "a plain SEND"),
    ];
    for (change, quirk, failure) in cases {
        let user = as_owner(shim::user_with(change));
        give_passes(&user, &[REAL_CARD]);
        let before = snapshot(&user);
        let ran = enable(&user, &format!("{WRITE_ONLY} {quirk}")).exited(1);
        let ran = ran.printed(failure).printed("fault is ours");
        assert!(ran.stderr.contains("nothing was changed"), "{ran:#?}");
        assert!(snapshot(&user) == before && is_stock(&default_provider(&user)));
        assert_eq!(passes(&user), [REAL_CARD]);
    }
}

#[test]
fn a_user_who_may_not_record_a_pass_is_told_so() {
    let user = owner();
    give_passes(&user, &[REAL_CARD]);
    // As root's, whose mode this user cannot change either.
    user.shell(&format!("chmod 555 {PASSES}; mv _etc/qedr-rs kept; chmod 555 _etc")).succeeded();
    let ran = enable(&user, "").succeeded().printed("the pass could not be recorded");
    ran.printed("Only root can record one");
    assert!(!gets_shortcuts(&user, ""));

    user.shell("chmod 755 _etc; mv kept _etc/qedr-rs").succeeded();
    user.qedr_rs("disable").succeeded().printed("The passes of the self-test stay");
    assert_eq!(passes(&user), [REAL_CARD]);
    user.shell(&format!("chmod 755 {PASSES}")).succeeded();
}

#[test]
fn a_failed_card_is_not_enabled_while_its_pass_cannot_be_removed() {
    let user = owner();
    give_passes(&user, &[MODEL]);
    user.shell(&format!("chmod 555 {PASSES}")).succeeded();
    let before = snapshot(&user);
    let ran = enable(&user, "--quirk eager-cq-overflow").exited(1);
    assert!(ran.stderr.contains("not enabled: cannot change"), "{ran:#?}");
    assert!(snapshot(&user) == before);
    user.shell(&format!("chmod 755 {PASSES}")).succeeded();
}

#[test]
fn the_need_for_sudo_is_told_before_the_test() {
    let user = owner();
    user.shell("chmod 444 cfg/libibverbs.d/qedr.driver").succeeded();
    enable(&user, "").refused(1, "try again with sudo");
}
