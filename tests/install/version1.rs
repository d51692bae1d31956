//! What the first release (commit 67e739c) left on a system, and what it printed.
//!
//! `version1/` holds that build's own output. In `enable.json`, `@LIB@` stands for the directory of
//! libibverbs, and `library` and `links` are what `qedr-rs-enabled/` held. `selftest.json` is from
//! a later release, the first to have that report.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::enable::{default_provider, give_scratch_system, snapshot};
use crate::user::{User, run};

#[derive(Deserialize)]
struct Enabled {
    library: String,
    links: Vec<String>,
    systems: Vec<System>,
}

/// The files of `libibverbs.d`.
#[derive(Deserialize)]
struct System {
    before: BTreeMap<String, String>,
    after: BTreeMap<String, String>,
}

fn write(user: &User, files: &BTreeMap<String, String>) {
    for (name, text) in files {
        let text = text.replace("@LIB@", &user.path("lib").to_string_lossy());
        let mut shell = user.command("sh");
        shell.args(["-c", r#"printf %s "$1" > "cfg/libibverbs.d/$0""#, name, &text]);
        run(&mut shell).succeeded();
    }
}

#[test]
fn what_its_enable_wrote_is_undone_exactly() {
    let enabled: Enabled = serde_json::from_str(include_str!("version1/enable.json")).unwrap();
    let Enabled { library, links, systems } = enabled;
    let copy = format!(
        "mkdir lib/qedr-rs-enabled; cd lib/qedr-rs-enabled; echo old > {library}
         for link in {}; do ln -s {library} $link; done",
        links.join(" ")
    );
    for system in systems {
        for enables_again in [false, true] {
            let mut user = User::new();
            give_scratch_system(&mut user, &[]);
            write(&user, &system.before);
            let before = snapshot(&user);
            write(&user, &system.after);
            user.shell(&copy).succeeded();
            user.qedr_rs("doctor").printed(", enabled system-wide");

            if enables_again {
                user.qedr_rs("enable").succeeded();
                assert!(default_provider(&user).ends_with("qedr-rs-enabled/libqedr_rs.so"));
            }
            user.qedr_rs("disable").succeeded().printed("Removed");
            assert!(snapshot(&user) == before, "{:?} was not restored", system.before);
        }
    }
}

/// Whether `now` has every key of `then`, with the same type of value.
fn extends(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| extends(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => extends(&now[0], &then[0]),
        _ => std::mem::discriminant(now) == std::mem::discriminant(then),
    }
}

#[test]
fn doctor_keeps_its_json() {
    let then: Value = serde_json::from_str(include_str!("version1/doctor.json")).unwrap();
    let doctor =
        "ulimit -l 64; \"$QEDR_RS\" run --emulate --kernel no-dpm \"$QEDR_RS\" doctor --json";
    let now = User::new().shell(doctor).exited(1).json();
    assert!(extends(&now, &then), "{now:#}");
}

#[test]
fn selftest_keeps_its_json() {
    let then: Value = serde_json::from_str(include_str!("version1/selftest.json")).unwrap();
    let user = User::new();
    for (at, name) in ["ldpm", "latency"].into_iter().enumerate() {
        let now = user.qedr_rs(&format!("selftest --emulate --json --check {name}")).succeeded();
        // Only the first entry of an array is compared.
        let mut then = then.clone();
        then["links"][0]["checks"].as_array_mut().unwrap().rotate_left(at);
        assert!(extends(&now.json(), &then), "{}", now.stdout);
    }
}
