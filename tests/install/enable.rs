//! These use a private libibverbs, with a configuration directory of its own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::user::User;

const CONFIG: &str = "cfg/libibverbs.d";

/// Gives `user` the system's libibverbs, with each `(from, to)` replaced in the file.
fn give_patched_libibverbs(user: &mut User, patches: &[(&str, &str)]) {
    let mut file = fs::read(qedr_client::library().unwrap().path().unwrap()).unwrap();
    for (from, to) in patches {
        let at = file.windows(from.len()).position(|bytes| bytes == from.as_bytes()).expect(from);
        file[at..][..from.len()].copy_from_slice(to.as_bytes());
    }
    user.shell(&format!("mkdir -p lib {CONFIG}")).succeeded();
    fs::write(user.path("lib/libibverbs.so.1"), file).unwrap();
    user.environment.push(("LD_LIBRARY_PATH", user.path("lib")));
}

/// The directory is relative, so that it fits in the place of the real one.
const OWN_CONFIG: (&str, &str) = ("/etc/libibverbs.d", "cfg//libibverbs.d");

pub fn give_scratch_system(user: &mut User, driver_files: &[(&str, &str)]) {
    give_patched_libibverbs(user, &[OWN_CONFIG]);
    for (name, text) in driver_files {
        user.shell(&format!("printf '{text}' > {CONFIG}/{name}")).succeeded();
    }
}

/// The mode and bytes of everything that `enable` might touch.
pub fn snapshot(user: &User) -> BTreeMap<PathBuf, (u32, Option<Vec<u8>>)> {
    let entries =
        [CONFIG, "lib"].into_iter().flat_map(|name| fs::read_dir(user.path(name)).unwrap());
    let describe =
        |path: PathBuf| (path.clone(), (path.metadata().unwrap().mode(), fs::read(path).ok()));
    entries.map(|entry| describe(entry.unwrap().path())).collect()
}

/// The library that serves a program with no settings.
pub fn default_provider(user: &User) -> PathBuf {
    // The run itself objects when that is the stock one, but still writes the stats.
    user.qedr_rs("run --emulate --stats stats.json env -u RDMAV_DRIVERS ibv_devinfo");
    let stats: qedr_emu_api::Stats =
        serde_json::from_slice(&fs::read(user.path("stats.json")).unwrap()).unwrap();
    stats.provider.unwrap_or_default().into()
}

pub fn is_stock(provider: &Path) -> bool {
    provider.to_string_lossy().contains("/libqedr-rdmav")
}

#[test]
fn enable_wins_and_disable_restores_every_byte() {
    let layouts: [&[_]; 8] = [
        &[("qedr.driver", "driver qedr\\n"), ("rxe.driver", "driver rxe\\n")],
        &[("qedr.driver", "# no last newline\\n\\tdriver  qedr")],
        &[("a", "driver qedr\\n"), ("qedr.driver", "driver qedr\\n"), ("z.old", "driver qedr\\n")],
        &[],
        &[("qedr.driver", "driver qedr\\ndriver /opt/mine/libqedr_rs\\n")],
        &[("qedr.driver", "driver qedr\\n"), ("mine", "driver /opt/mine/libqedr_rs")],
        &[("qedr-rs.driver", "driver /opt/mine/libqedr_rs\\n")],
        &[("qedr-rs.driver", "# mine\\n")],
    ];
    for files in layouts {
        let mut user = User::new();
        give_scratch_system(&mut user, files);
        let before = snapshot(&user);
        assert_eq!(
            is_stock(&default_provider(&user)),
            files.iter().any(|it| it.0 == "qedr.driver")
        );

        let changed = user.path("lib/libibverbs.so.1").display().to_string();
        user.qedr_rs("enable")
            .succeeded()
            .printed("Checked: ")
            .printed(&changed)
            .printed("qedr-rs env");
        let once = snapshot(&user);
        user.qedr_rs("enable").succeeded();
        assert!(snapshot(&user) == once, "enabling twice differs");
        assert_eq!(default_provider(&user), user.path("lib/qedr-rs-enabled/libqedr_rs.so"));

        user.qedr_rs("disable").succeeded().printed("Removed");
        assert!(snapshot(&user) == before, "{files:?} was not restored");
        user.qedr_rs("disable").succeeded().printed("was not enabled");
        user.assert_no_temporary_file();
    }
}

pub fn enabled_user() -> User {
    let mut user = User::new();
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    user.qedr_rs("enable").succeeded();
    user
}

#[test]
fn once_enabled_programs_get_ours_and_stock_can_still_be_chosen() {
    let user = enabled_user();
    let stats = user.ping_pong("env -u RDMAV_DRIVERS");
    assert!(stats.provider.unwrap().ends_with("qedr-rs-enabled/libqedr_rs.so"));
    user.qedr_rs("run --emulate --stock ibv_devinfo").succeeded().printed("qedr0");
    user.qedr_rs("doctor").printed(", enabled system-wide");
}

#[test]
fn stock_remains_the_fallback() {
    let user = enabled_user();
    // To libibverbs, an ABI that we do not know is a missing link.
    user.shell("rm lib/qedr-rs-enabled/libqedr_rs-rdmav*").succeeded();
    assert!(is_stock(&default_provider(&user)));
}

#[test]
fn enable_changes_nothing_when_it_fails() {
    let mut user = User::new();
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);

    user.shell(&format!("chmod 444 {CONFIG}/qedr.driver")).succeeded();
    let before = snapshot(&user);
    user.qedr_rs("enable").refused(1, "try again with sudo");
    assert!(snapshot(&user) == before);

    user.shell(&format!("chmod 644 {CONFIG}/qedr.driver")).succeeded();
    fs::write(user.bin.join("libqedr_rs.so"), "not a library").unwrap();
    let before = snapshot(&user);
    let ran = user.qedr_rs("enable").exited(1);
    assert!(ran.stderr.contains("not enabled") && ran.stderr.contains("libqedr-rdmav"), "{ran:#?}");
    assert!(snapshot(&user) == before);
}

#[test]
fn a_file_with_room_for_half_of_the_entry_is_left_as_it_was() {
    let mut user = User::new();
    give_scratch_system(&mut user, &[("a", "driver qedr\\n"), ("qedr.driver", "driver qedr\\n")]);
    // The limit has to let the provider be copied, so a comment makes the file as long.
    let blocks = user.bin.join("libqedr_rs.so").metadata().unwrap().len() as usize / 512 + 1;
    let limited = |verb| user.shell(&format!("ulimit -f {blocks}; exec \"$QEDR_RS\" {verb}"));
    for room in [0, 2, 30, 70] {
        let text = format!("driver qedr\n{}\n", "#".repeat(blocks * 512 - 13 - room));
        fs::write(user.path(CONFIG).join("qedr.driver"), text).unwrap();
        let before = snapshot(&user);
        limited("enable").refused(1, "qedr.driver");
        assert!(snapshot(&user) == before, "with room for {room} bytes");
        if room == 0 {
            user.qedr_rs("enable").succeeded();
            limited("disable").succeeded();
            assert!(snapshot(&user) == before, "`disable` needs no room");
        }
    }
}

#[test]
fn several_enables_at_once_leave_it_enabled() {
    let user = enabled_user();
    let once = snapshot(&user);
    user.qedr_rs("disable").succeeded();
    let all = r#"for _ in 1 2 3 4 5 6; do "$QEDR_RS" enable & all="$all $!"; done
        for one in $all; do wait "$one"; done"#;
    user.shell(all).succeeded();
    assert!(snapshot(&user) == once);
    assert_eq!(default_provider(&user), user.path("lib/qedr-rs-enabled/libqedr_rs.so"));
}

pub fn user_of_an_unknown_libibverbs() -> User {
    let mut user = User::new();
    let path = qedr_client::library().unwrap().path().unwrap();
    let file = fs::read(path).unwrap();
    let mut strings = file.split(|&byte| byte == 0).filter_map(|bytes| str::from_utf8(bytes).ok());
    let abi = strings.find(|string| string.starts_with("IBVERBS_PRIVATE_")).unwrap();
    give_patched_libibverbs(&mut user, &[OWN_CONFIG, (abi, "IBVERBS_PRIVATE_99")]);
    user
}

#[test]
fn an_unknown_libibverbs_is_refused() {
    let user = user_of_an_unknown_libibverbs();
    user.qedr_rs("enable").refused(1, "does not know this libibverbs");
    user.qedr_rs("run --emulate true").refused(125, "does not know this libibverbs");
}
