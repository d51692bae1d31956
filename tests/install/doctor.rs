use serde_json::{Value, json};

use crate::user::{Ran, User};

fn findings(ran: Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap()
}

pub fn problems(ran: Ran) -> Vec<String> {
    let findings = findings(ran);
    let all = findings["problems"].as_array().unwrap().iter();
    all.map(|problem| problem["code"].as_str().unwrap().into()).collect()
}

#[test]
fn it_describes_each_device() {
    let user = User::new();
    let doctor = |flags| user.qedr_rs(&format!("run --emulate {flags} \"$QEDR_RS\" doctor --json"));

    let roce = findings(doctor("--nics 2 --dpm-windows 6").succeeded());
    assert_eq!(roce["libibverbs"]["supported"], true);
    assert_eq!(roce["devices"][1]["name"], "qedr1");
    let expected = json!({
        "protocol": "roce", "firmware": "8.59.1.0", "provider": user.bin.join("libqedr_rs.so"),
        "port_active": true, "gid_index": 0, "edpm": true, "ldpm": true, "dpm_windows": 6,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&roce["devices"][0][key], value, "{key}");
    }

    let iwarp = &findings(doctor("--iwarp").succeeded())["devices"][0];
    assert_eq!(
        json!([iwarp["protocol"], iwarp["edpm"], iwarp["ldpm"]]),
        json!(["iwarp", false, true])
    );
    assert_eq!(problems(doctor("--kernel no-dpm").exited(1)), ["no_dpm"]);

    let text = user.qedr_rs("run --emulate \"$QEDR_RS\" doctor").succeeded();
    text.printed("RoCE, firmware 8.59.1.0 (emulated)").printed("No problem found");
}

#[test]
fn it_says_what_to_do_about_a_missing_module_and_a_low_limit() {
    let mut user = User::new();
    user.environment.push(("SYSFS_PATH", user.path("sys")));
    assert!(problems(user.qedr_rs("doctor --json").exited(1)).contains(&"no_nic".into()));

    let ran = user.shell(
        "mkdir -p sys/bus/pci/devices/0000:3b:00.0
         echo pci:v00001077d00008070sv00001077sd00000001bc02sc00i00 \
             > sys/bus/pci/devices/0000:3b:00.0/modalias
         ulimit -l 64
         \"$QEDR_RS\" doctor",
    );
    let ran = ran.exited(1).printed("0000:3b:00.0 has no RDMA device").printed("modprobe qedr");
    ran.printed("only 64 KiB").printed("memlock unlimited");
}
