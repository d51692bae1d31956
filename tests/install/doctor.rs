//! Each problem code has a test of its name.

use std::fs;

use qedr_tests::workspace_root;
use serde_json::{Value, json};

use crate::enable::{enabled_user, user_of_an_unknown_libibverbs};
use crate::shim::{self, WRITE_ONLY};
use crate::user::{Ran, User};

/// The codes, without repeats. Asserts the exit status that goes with them.
fn problems(ran: Ran) -> Vec<String> {
    let findings = ran.json();
    let all = findings["problems"].as_array().unwrap().iter();
    let mut codes: Vec<String> = all.map(|found| found["code"].as_str().unwrap().into()).collect();
    codes.dedup();
    ran.exited((!codes.is_empty()).into());
    codes
}

fn emulated(user: &User, options: &str) -> Ran {
    user.qedr_rs(&format!("doctor --json --emulate {options}"))
}

/// On one emulated NIC, whose sysfs tree `script` changes from within it.
fn after(user: &User, options: &str, script: &str) -> Ran {
    let script = format!("(cd \"$SYSFS_PATH/class\"; {script}); \"$QEDR_RS\" doctor --json");
    user.qedr_rs(&format!("run --emulate {options} sh -ec '{script}'"))
}

fn has(code: &str, ran: Ran) -> bool {
    problems(ran).iter().any(|found| found == code)
}

fn dpm(ran: &Ran) -> Value {
    let device = &ran.json()["devices"][0];
    json!([device["dpm"], device["edpm"], device["ldpm"]])
}

#[test]
fn it_describes_each_device() {
    let user = User::new();
    let roce = emulated(&user, "--dpm-windows 6").succeeded().json();
    assert_eq!(json!([roce["libibverbs"]["supported"], roce["emulated"]]), json!([true, true]));
    assert_eq!(roce["devices"][1]["name"], "qedr1");
    let expected = json!({
        "protocol": "roce", "firmware": "8.59.1.0", "provider": user.bin.join("libqedr_rs.so"),
        "port_active": true, "gid_index": 0, "edpm": true, "ldpm": true, "dpm_windows": 6,
        "pci_id": "1077:8070", "pci_subsystem_id": "1077:0001",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&roce["devices"][0][key], value, "{key}");
    }

    let iwarp = emulated(&user, "--iwarp").succeeded();
    assert_eq!(iwarp.json()["devices"][0]["protocol"], "iwarp");
    assert_eq!(dpm(&iwarp), json!([true, false, true]));

    for command in ["doctor --emulate", "run --emulate \"$QEDR_RS\" doctor"] {
        let text = user.qedr_rs(command).succeeded();
        text.printed("RoCE, firmware 8.59.1.0 (emulated)").printed("No problem found");
    }
    user.qedr_rs("doctor --iwarp").refused(2, "--emulate");
    user.assert_no_temporary_file();
}

#[test]
fn every_code_has_a_test_and_is_in_the_manual() {
    let read = |path| fs::read_to_string(workspace_root().join(path)).unwrap();
    let (source, manual) = (read("cli/src/doctor.rs"), read("docs/install.md"));
    let health = read("cli/src/nic/health.rs");
    let notes = source.split(".note(").skip(1).filter(|rest| !rest.starts_with("code,"));
    let codes =
        notes.chain(health.split("  code: ").skip(1)).map(|it| it.split('"').nth(1).unwrap());
    let codes: Vec<_> = codes.collect();
    assert!(codes.contains(&"no_gid"), "{codes:?}");
    for code in codes {
        assert!(include_str!("doctor.rs").contains(&format!("#[test]\nfn {code}()")), "{code}");
        assert!(manual.contains(&format!("`{code}`")), "{code}");
    }
}

#[test]
fn no_libibverbs() {
    let mut user = User::new();
    user.shell("mkdir lib; echo broken > lib/libibverbs.so.1").succeeded();
    user.environment.push(("LD_LIBRARY_PATH", user.path("lib")));
    assert!(has("no_libibverbs", user.qedr_rs("doctor --json")));
}

#[test]
fn unsupported_libibverbs() {
    let user = user_of_an_unknown_libibverbs();
    assert!(has("unsupported_libibverbs", user.qedr_rs("doctor --json")));
}

#[test]
fn no_nic() {
    assert_eq!(
        problems(after(&User::new(), "", "rm -r infiniband/* infiniband_verbs/u*")),
        ["no_nic"]
    );
}

#[test]
fn no_rdma_device() {
    let script =
        "mkdir -p ../bus/pci/devices; mv infiniband/qedr0/device ../bus/pci/devices/3b:00.0
                  rm -r infiniband/* infiniband_verbs/u*";
    let ran = after(&User::new(), "", script);
    let ran = ran.printed("3b:00.0 has no RDMA device").printed("modprobe qedr");
    assert_eq!(problems(ran), ["no_rdma_device"]);
}

#[test]
fn unusable_device() {
    let ran = after(&User::new(), "", "rm -r infiniband_verbs/uverbs0");
    assert_eq!(problems(ran.printed("no uverbs node")), ["unusable_device"]);
}

#[test]
fn port_down() {
    let user = shim::user_with("port-down");
    assert_eq!(problems(emulated(&user, WRITE_ONLY)), ["port_down"]);
    user.qedr_rs(&format!("selftest --emulate {WRITE_ONLY}")).refused(1, "port is down");
}

/// A port with no address still has the link-local GIDs that Linux makes from its MAC.
#[test]
fn no_gid() {
    let user = User::new();
    let set = |address: &str, indexes: &str| {
        let script = format!(
            "for n in {indexes}; do echo {address} > infiniband/qedr0/ports/1/gids/$n; done"
        );
        after(&user, WRITE_ONLY, &script)
    };
    let none = ["0000"; 8].join(":");
    let link_local_only = set(&none, "0 2 3");
    assert_eq!(link_local_only.json()["devices"][0]["gid_index"], 1);
    assert_eq!(problems(link_local_only), ["no_gid"]);
    assert_eq!(problems(set(&none, "0 3")), ["no_gid"], "RoCE v1 is not enough");
    assert_eq!(problems(set(&none, "0 1 2 3")), ["no_gid"]);
    assert_eq!(problems(set("2001:0db8:0000:0000:0000:0000:0000:0001", "0 2 3")), [""; 0]);
}

#[test]
fn no_dpm() {
    let user = User::new();
    for options in ["--kernel no-dpm", "--kernel no-dpm,no-dpm-sizes", "--kernel no-dpm --iwarp"] {
        let ran = emulated(&user, options);
        assert_eq!(dpm(&ran), json!([false, false, false]));
        assert_eq!(problems(ran), ["no_dpm"]);
    }
}

#[test]
fn a_kernel_that_answers_dpm_enabled_has_no_problem() {
    let user = shim::user_with("dpm-enabled");
    assert_eq!(dpm(&emulated(&user, WRITE_ONLY).succeeded()), json!([true, true, false]));
    let iwarp = emulated(&user, &format!("{WRITE_ONLY} --iwarp")).succeeded();
    assert_eq!(dpm(&iwarp), json!([true, false, false]));
}

#[test]
fn low_memlock() {
    let ran = User::new().shell("ulimit -l 64; \"$QEDR_RS\" doctor --json");
    assert!(has("low_memlock", ran.printed("only 64 KiB").printed("memlock unlimited")));
}

#[test]
fn unknown_setting() {
    let ran = User::new().shell("QEDR_RS_DOORBELL=stock \"$QEDR_RS\" doctor --emulate --json");
    assert_eq!(problems(ran.printed("the nearest is QEDR_RS_DOORBELLS")), ["unknown_setting"]);
}

/// Doctor and the provider must agree on the values.
#[test]
fn invalid_setting() {
    let user = User::new();
    let with = |settings, command| {
        problems(user.shell(&format!("{settings} \"$QEDR_RS\" {command} --json")))
    };
    for wrong in ["QEDR_RS_DOORBELLS=stok", "QEDR_RS_DPM=of", "QEDR_RS_INLINE=256"] {
        for command in ["doctor --emulate", "run --emulate --stock \"$QEDR_RS\" doctor"] {
            assert_eq!(with(wrong, command), ["invalid_setting"], "{wrong} {command}");
        }
    }
    for right in [
        "QEDR_RS_DOORBELLS=Default QEDR_RS_DPM=' 0'",
        "QEDR_RS_DOORBELLS= QEDR_RS_DPM=yes QEDR_RS_INLINE=On",
    ] {
        assert_eq!(with(right, "doctor --emulate"), [""; 0], "{right}");
    }
}

#[test]
fn provider_fails() {
    let user = User::new();
    fs::write(user.bin.join("libqedr_rs.so"), "not a library").unwrap();
    assert_eq!(problems(after(&user, "--stock", "true")), ["provider_fails"]);
}

#[test]
fn stale_provider() {
    let user = enabled_user();
    emulated(&user, "").succeeded();
    user.shell("echo >> lib/qedr-rs-enabled/libqedr_rs.so").succeeded();
    assert_eq!(problems(emulated(&user, "")), ["stale_provider"]);
}

/// Puts Debian's `tool` on the user's PATH, to be run after the shell commands in `before`.
fn give_tool(user: &mut User, tool: &str, before: &str) {
    let script = format!("#!/bin/sh\n{before}\nexec /usr/bin/{tool} \"$@\"\n");
    fs::write(user.path(tool), script).unwrap();
    user.shell(&format!("install {tool} programs/")).succeeded();
    user.environment.push(("UCX_NET_DEVICES", "qedr0:1,lo".into()));
    user.environment.push(("FI_TCP_IFACE", "lo".into()));
}

#[test]
fn it_describes_the_middleware_on_path() {
    let mut user = User::new();
    assert_eq!(emulated(&user, "").json()["middleware"], json!([]));
    give_tool(&mut user, "fi_info", "");
    let findings = emulated(&user, "").succeeded().json();
    let expected = json!({
        "name": "libfabric", "libibverbs": findings["libibverbs"]["path"], "uses_rdma": true,
        "provider": user.bin.join("libqedr_rs.so"), "transport": "verbs;ofi_rxm on qedr0",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&findings["middleware"][0][key], value, "{key}");
    }
    assert_eq!(emulated(&user, "--no-middleware").json()["middleware"], json!([]));
    user.assert_no_temporary_file();
}

#[test]
fn middleware_off_nic() {
    let mut user = User::new();
    give_tool(&mut user, "fi_info", "export FI_PROVIDER=tcp,ofi_rxm");
    assert_eq!(problems(emulated(&user, "").printed("would use tcp")), ["middleware_off_nic"]);
}

#[test]
fn middleware_fails() {
    let mut user = User::new();
    give_tool(&mut user, "ucx_info", "unset UCX_RC_VERBS_TX_MIN_SGE UCX_TLS");
    let ran = emulated(&user, "").printed("sge:5").printed("UCX_RC_VERBS_TX_MIN_SGE=4");
    assert_eq!(problems(ran), ["middleware_fails"]);
}

#[test]
fn old_ucx() {
    let mut user = User::new();
    let as_old = "[ \"$1\" != -v ] || exec echo '# Version 1.13.1'; export UCX_TLS=^ib";
    give_tool(&mut user, "ucx_info", as_old);
    assert_eq!(problems(emulated(&user, "")), ["old_ucx"]);
}

/// The tool has the system's libibverbs, and not the user's, in which the provider is enabled.
#[test]
fn middleware_on_stock() {
    let mut user = enabled_user();
    give_tool(&mut user, "fi_info", "unset LD_LIBRARY_PATH");
    let in_job = |start: &str| {
        let job = format!("unset RDMAV_DRIVERS; {start} \"$QEDR_RS\" doctor --json");
        user.qedr_rs(&format!("run --emulate sh -ec '{job}'"))
    };
    assert_eq!(in_job("").json()["problems"][0]["code"], "middleware_on_stock");
    let findings = in_job("eval \"$(\"$QEDR_RS\" env)\";").succeeded().json();
    let enabled = user.path("lib/qedr-rs-enabled/libqedr_rs.so");
    assert_eq!(findings["middleware"][0]["provider"], json!(enabled));
}

#[test]
fn enabled_but_unused() {
    let user = enabled_user();
    let findings = after(&user, "--stock", "true").json();
    assert_eq!(findings["problems"][0]["code"], "enabled_but_unused");
}

#[test]
fn old_firmware() {
    let with = |version| {
        problems(after(&User::new(), "", &format!("echo {version} > infiniband/qedr0/fw_ver")))
    };
    assert_eq!([with("8.42.2.0"), with("8.70.4.0")], [&["old_firmware"][..], &[]]);
}

/// The hints that have this code.
pub fn hints(findings: &Value, code: &str) -> Vec<String> {
    let those = findings["hints"].as_array().unwrap().iter().filter(|hint| hint["code"] == code);
    those.map(|hint| hint["hint"].as_str().unwrap().into()).collect()
}

#[test]
fn it_hints_at_the_crashes_that_the_firmware_has() {
    let user = User::new();
    let crashes = |version| {
        let ran = after(&user, "", &format!("echo {version} > infiniband/qedr0/fw_ver"));
        let text = hints(&ran.succeeded().json(), "firmware_crashes").concat();
        ["32 SRQs", "read responses"].map(|crash| text.contains(crash))
    };
    let found = ["8.59.1.0", "8.70.2.0", "8.70.4.0"].map(crashes);
    assert_eq!(found, [[true, true], [false, true], [false, false]]);
}

#[test]
fn it_says_whether_each_device_gets_the_shortcuts_and_their_lack_is_only_a_hint() {
    let user = User::new();
    for (setting, on, reason, text) in [
        ("fast", true, "set_to_fast", "on with qedr-rs, because QEDR_RS_DOORBELLS is fast"),
        ("stock", false, "set_to_stock", "off with qedr-rs, because QEDR_RS_DOORBELLS is stock"),
        ("default", false, "no_pass", "off with qedr-rs, because no pass of the self-test"),
    ] {
        let doctor = format!("QEDR_RS_DOORBELLS={setting} \"$QEDR_RS\" doctor --emulate");
        user.shell(&doctor).succeeded().printed(text).printed("No problem found");
        let findings = user.shell(&format!("{doctor} --json")).succeeded().json();
        assert_eq!(findings["devices"][1]["shortcuts"], json!({ "on": on, "reason": reason }));
        assert_eq!(hints(&findings, "no_pass").len(), usize::from(reason == "no_pass"));
    }
}

#[test]
fn leaked_qp_numbers() {
    let libfabric = "for run in 1 2 3; do /usr/bin/fi_info -p verbs > /dev/null; done";
    // `run --stock` fails regardless, as doctor tries our provider too.
    let with = |options| after(&User::new(), options, libfabric).json()["problems"].clone();
    assert_eq!(with("--stock")[0]["code"], "leaked_qp_numbers");
    assert_eq!([with(""), with("--stock --kernel keeps-qp-numbers")], [json!([]), json!([])]);
}

/// On stock they would leak QP numbers.
#[test]
fn its_probes_run_on_this_provider_and_it_names_the_one_that_a_job_would_get() {
    let mut user = User::new();
    for tool in ["ucx_info", "fi_info"] {
        let look = format!(r#""$QEDR_RS" doctor --json --no-middleware > {tool}.json"#);
        give_tool(&mut user, tool, &look);
    }
    let findings = after(&user, "--stock", "true").json();
    for (index, tool) in ["ucx_info", "fi_info"].into_iter().enumerate() {
        let seen = user.shell(&format!("cat {tool}.json")).json();
        assert_eq!(seen["devices"][0]["provider"], json!(user.bin.join("libqedr_rs.so")));
        let for_a_job = findings["middleware"][index]["provider"].as_str().unwrap();
        assert!(for_a_job.contains("/libqedr-rdmav"), "{findings:#}");
    }
}
