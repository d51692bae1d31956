//! Programs that detach or drop root get the provider that the user chose, and nobody else's.
//!
//! An outer run plays a machine with a card. It fails if stock serves any process.

use std::fs;

use qedr_tests::workspace_root;
use serde_json::{Value, json};

use crate::user::{Ran, User, ping_pong_script, wait_until};

const ON_A_CARD: &str = r#""$QEDR_RS" run --emulate --nics 2 env -u RDMAV_DRIVERS"#;

fn json_in(user: &User, name: &str) -> Value {
    serde_json::from_slice(&fs::read(user.path(name)).unwrap()).unwrap()
}

/// Makes `./daemon`, which detaches, and opens its devices only when a line comes through `go`.
fn write_daemon(user: &User, work: &str) {
    fs::write(user.path("work"), format!("read -r line < go\n{work}\necho > done")).unwrap();
    fs::write(user.path("daemon"), "exec setsid -f sh -e work < /dev/null > log 2>&1").unwrap();
    user.shell("mkfifo go done").succeeded();
}

/// The substitution ends only when nothing holds the run's output any more.
fn start_then_release(run: &str) -> String {
    format!("said=$({run} sh daemon); echo > go; cat done")
}

fn wait_for_cleanup(user: &User) {
    wait_until("the directory goes", || fs::read_dir(user.path("tmp")).unwrap().count() == 0);
}

#[test]
fn a_daemon_that_detaches_gets_the_provider_on_a_card() {
    let user = User::new();
    write_daemon(&user, r#""$QEDR_RS" doctor --json > seen"#);
    let script = start_then_release(r#""$QEDR_RS" run"#);
    user.shell(&format!("{ON_A_CARD} sh -ec '{script}'")).succeeded();
    let provider = user.bin.join("libqedr_rs.so");
    assert_eq!(json_in(&user, "seen")["devices"][0]["provider"], provider.to_str().unwrap());
    wait_for_cleanup(&user);
}

#[test]
fn a_daemon_that_detaches_keeps_its_emulated_nics_and_their_addresses() {
    let (user, address) = (User::new(), qedr_tests::unique_address());
    let run = format!(r#""$QEDR_RS" run --emulate --nics 2 --addr {address}"#);
    let work =
        format!("{}\n{run} true 2> refusal || true", ping_pong_script("QEDR_RS_STATS=lines"));
    write_daemon(&user, &work);
    let ran = user.shell(&start_then_release(&format!("{run} --stats stats.json"))).succeeded();
    assert!(ran.stderr.contains("has left a process running"), "{ran:#?}");
    assert_eq!(fs::read_to_string(user.path("lines")).unwrap().lines().count(), 2);
    user.shell("cat refusal").printed("is in use");
    wait_for_cleanup(&user);
}

#[test]
fn no_library_is_put_where_another_user_could_replace_it() {
    let user = User::new();
    user.shell("mkdir -m 777 open; mkdir open/mine").succeeded();
    let drivers = |script: &str| user.shell(&format!("umask 0; {script}")).succeeded().stdout;
    let run = r#""$QEDR_RS" run --emulate printenv RDMAV_DRIVERS"#;
    assert!(drivers(&format!("TMPDIR=$HOME/open/mine {run}")).starts_with("/tmp/qedr-rs-"));
    let env = r#"eval "$("$QEDR_RS" env --emulate)"; echo "$RDMAV_DRIVERS""#;
    let stem = drivers(&format!("export XDG_CACHE_HOME=$HOME/open/mine; {env}"));
    assert!(stem.starts_with(user.path(".cache").to_str().unwrap()), "{stem}");
    assert_eq!(drivers("find .cache ! -type l -perm /022"), "");
}

/// Root's own copy of the build, which no other user can reach, as under `/root`.
fn as_root(user: &User, script: &str) -> Ran {
    let start = r#"top=$(mktemp -d); trap 'rm -r "$top"' EXIT
        cp "${QEDR_RS%/*}"/* "$top"; export QEDR_RS="$top/qedr-rs" TMPDIR="$top""#;
    user.root_shell(&format!("{start}\n{script}")).succeeded()
}

#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_a_program_that_drops_it_gets_the_provider_and_its_counts_are_kept() {
    let user = User::new();
    let both = format!("sh -ec '{}'", ping_pong_script("$DROP"));
    for umask in ["077", "0"] {
        let options = "--emulate --nics 2 --stats model.json --record record --pcap capture";
        as_root(
            &user,
            &format!("umask {umask}; \"$QEDR_RS\" run {options} {both}; chmod a+r *.json"),
        );
        as_root(
            &user,
            &format!("umask {umask}; {ON_A_CARD} \"$QEDR_RS\" run --stats card.json {both}"),
        );
        as_root(&user, "chmod 644 card.json record capture");
        let [model, card] = ["model.json", "card.json"].map(|name| json_in(&user, name));
        assert_eq!(model["send_wqes"], 200);
        assert!(card["edpm"].as_u64().unwrap() > 100, "{card}");
        assert!(card["provider"].as_str().unwrap().ends_with("/libqedr_rs.so"), "{card}");
        assert_eq!(user.shell("grep -c '\"sq_wqe\"' record").stdout, "200\n");
        user.shell("tshark -r capture").succeeded().printed("RC Send Only");
        as_root(&user, "rm card.json model.json record capture");
    }
}

#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_nothing_that_is_loaded_can_be_changed_by_the_user_that_it_drops_to() {
    let check = r#"for file in "$RDMAV_DRIVERS-rdmav34.so" "$LD_PRELOAD"; do
            for path in "$file" "$(realpath "$file")"; do
                test -r "$path"
                while [ "$path" != /tmp ] && [ "$path" != / ]; do
                    test ! -w "$path"; path=$(dirname "$path")
                done
            done
        done
        test ! -r "$QEDR_EMU_DIR/..""#;
    // This build is in a directory that the user can write, as under sudo.
    User::new()
        .root_shell(&format!("umask 0; \"$QEDR_RS\" run --emulate $DROP sh -exc '{check}'"))
        .succeeded();
}

#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_env_names_a_provider_that_every_user_can_load() {
    let job = r#"eval "$("$QEDR_RS" env)"; echo "$RDMAV_DRIVERS"; $DROP ibv_devinfo"#;
    // A private `/var/cache`, so that the machine's stays as it is.
    let script = format!(
        "umask 077; export XDG_CACHE_HOME=$top; mkdir -m 755 $top/cache; export job='{job}'
         unshare --mount sh -ec 'mount --bind \"$TMPDIR/cache\" /var/cache; {ON_A_CARD} sh -ec \"$job\"'"
    );
    as_root(&User::new(), &script).printed("/var/cache/qedr-rs/providers/").printed("qedr1");
}

#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_a_packages_own_files_serve_a_program_that_drops_it() {
    let script = format!(
        r#"TMPDIR=/tmp; chmod 755 $top; mkdir -p $top/usr/bin; mv $top/qedr-rs $top/usr/bin
        QEDR_RS=$top/usr/bin/qedr-rs; $QEDR_RS package-files $top/usr; mv $top/*.so $top/usr/lib/qedr-rs
        {ON_A_CARD} $QEDR_RS run $DROP $QEDR_RS doctor --no-middleware
        {ON_A_CARD} sh -ec 'eval "$($QEDR_RS env)"; $DROP $QEDR_RS doctor --no-middleware'"#
    );
    let ran = as_root(&User::new(), &script);
    assert_eq!(ran.stdout.matches("/usr/lib/qedr-rs/libqedr_rs.so\n").count(), 4, "{ran:#?}");
}

/// The blocks of a page of the manual that are marked as `kind`.
fn blocks(page: &str, kind: &str) -> Vec<String> {
    let text = fs::read_to_string(workspace_root().join("docs").join(page)).unwrap();
    let start = format!("{kind}\n");
    text.split("```").filter_map(|block| Some(block.strip_prefix(&start)?.into())).collect()
}

#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_the_manuals_steps_export_the_counts_of_a_service_with_its_own_user_and_umask() {
    let user = User::new();
    let units = blocks("monitoring.md", "ini").concat();
    let line = |key: &str| units.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    let make =
        blocks("monitoring.md", "sh").into_iter().find(|it| it.contains("tmpfiles")).unwrap();
    let service = format!(
        "umask 077; {} \"$QEDR_RS\" run --emulate --nics 2 sh -ec '{}'",
        line("Environment="),
        ping_pong_script("$DROP")
    );
    let script = format!(
        "mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /etc/tmpfiles.d
         sudo() {{ \"$@\"; }}; PATH=$TMPDIR:$PATH
         {make}
         ({service}); ({service})
         cd \"$TMPDIR\"; {export}; {export}; cat qedr.prom; ls /run/qedr-rs",
        export = line("ExecStart=")
    );
    fs::write(user.path("steps"), script).unwrap();
    let ran = as_root(&user, "unshare --mount sh -e steps")
        .printed("qedr_rs_skipped_files 0\nended.sums\n");
    let series = "qedr_rs_edpm_total{program=\"ibv_rc_pingpong\",device=\"qedr1\"} ";
    let edpm = ran.stdout.lines().find_map(|line| line.strip_prefix(series)).unwrap();
    assert!((101..=200).contains(&edpm.parse::<u32>().unwrap()), "{ran:#?}");
}

/// It detaches and drops root before it opens the device.
#[test]
#[ignore = "needs root, as `cargo xtask test --storage` does"]
fn as_root_cephs_monitor_gets_the_provider_and_its_counts_are_kept() {
    let (user, ceph) = (User::new(), qedr_tests::ceph::Files::new(fastrand::u16(20_000..32_000)));
    let start = r#""$QEDR_RS" run ceph-mon --id a --setuser 65534 --setgroup 65534 --pid-file $PWD/pid
        trap "kill $(cat pid); tail --pid $(cat pid) -f /dev/null" EXIT
        "$QEDR_RS" run rados lspools > /dev/null
        "$QEDR_RS" stats --json "$QEDR_RS_STATS_DIR""#;
    let script = format!(
        "cp -r {files} $top/ceph; chmod 711 $top; cd $top/ceph; sed -i 's|{files}|'$PWD'|' ceph.conf
         chown -R 65534:65534 .; chmod 755 .; mkdir -m 1777 counts; PATH='{path}'
         CEPH_CONF=$PWD/ceph.conf QEDR_RS_STATS_DIR=$PWD/counts {ON_A_CARD} sh -ec '{start}'",
        files = ceph.path().display(),
        path = qedr_tests::storage_path()
    );
    let monitor = &as_root(&user, &script).json()["processes"][0];
    assert_eq!([&monitor["program"], &monitor["live"]], [&json!("ceph-mon"), &json!(true)]);
    assert!(monitor["small_not_inline"].as_u64().unwrap() > 0, "{monitor}");
}
