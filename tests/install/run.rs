use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;

use qedr_emu_api::config::ROCE_PORT;
use qedr_tests::unique_address;

use crate::user::{AWKWARD, User, ping_pong_script, wait_until};

#[test]
fn mistakes_get_one_line() {
    let user = User::new();
    user.shell("touch plain-file").succeeded();
    for (arguments, code, text) in [
        ("run --emulat true", 2, "a similar argument exists: '--emulate'"),
        ("run --emulate", 2, "<COMMAND>"),
        ("run --strict true", 2, "--emulate"),
        ("run --stock --stats file true", 125, "the stock provider keeps no counts"),
        ("run --lose-packets 0.1 true", 2, "--emulate"),
        ("run --emulate --lose-packets 10% true", 2, "from 0 to 1"),
        ("run --emulate --addr 192.0.2.1 true", 2, "loopback"),
        ("run --emulate --nics 0 true", 2, "--nics"),
        ("run --emulate --nics 1 --addr 127.0.0.2,127.0.0.3 true", 125, "2 addresses"),
        ("run --emulate --stats nowhere/file true", 125, "cannot write nowhere/file"),
        ("run --emulate --pcap /dev/full true", 125, "cannot write /dev/full"),
        ("run --emulate --pcap - --stats - true", 125, "cannot share standard output"),
        ("run --emulate no-such-program", 127, "no-such-program: command not found"),
        ("run --emulate ./plain-file", 126, "cannot run ./plain-file"),
        ("selftset", 2, "selftest"),
    ] {
        user.qedr_rs(arguments).refused(code, text);
    }
    user.assert_no_temporary_file();
}

#[test]
fn without_a_nic_it_suggests_the_emulator() {
    let mut user = User::new();
    user.environment.push(("SYSFS_PATH", user.path("empty")));
    user.qedr_rs("run true").refused(125, "add --emulate");
    user.qedr_rs("selftest").refused(1, "add --emulate");
}

#[test]
fn a_libibverbs_that_does_not_load_is_named() {
    let mut user = User::new();
    user.shell("mkdir lib; touch lib/libibverbs.so.1").succeeded();
    user.environment.push(("LD_LIBRARY_PATH", user.path("lib")));
    user.qedr_rs("run --emulate true").refused(125, "cannot load libibverbs.so.1");
    user.qedr_rs("selftest --emulate").refused(1, "cannot load libibverbs.so.1");
    user.qedr_rs("doctor --json").exited(1).printed("no_libibverbs");
}

#[test]
fn a_missing_library_is_named() {
    let user = User::new();
    fs::remove_file(user.bin.join("libqedr_emu.so")).unwrap();
    user.qedr_rs("run --emulate true").refused(125, "libqedr_emu.so is in neither");
}

#[test]
fn a_busy_address_is_refused() {
    let (user, address) = (User::new(), unique_address());
    let run = format!("run --emulate --addr {address}");
    let in_use = format!("{address} is in use");
    user.qedr_rs(&format!("{run} \"$QEDR_RS\" {run} true")).refused(125, &in_use);
    user.qedr_rs(&format!("{run} true")).succeeded();
    let _other_program = UdpSocket::bind((address, ROCE_PORT)).unwrap();
    user.qedr_rs(&format!("{run} true")).refused(125, &in_use);
}

#[test]
fn it_ends_as_the_command_does() {
    let user = User::new();
    user.qedr_rs("run --emulate -- sh -c 'echo \"$0\"; exit 7' '-a  b'").exited(7).printed("-a  b");
    let mut run = user.command(user.bin.join("qedr-rs"));
    let status = run.args(["run", "--emulate", "sh", "-c", "kill -USR2 $$"]).status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGUSR2));
    user.assert_no_temporary_file();
}

#[test]
fn stats_are_summed_over_processes_whatever_tmpdir_is_called() {
    let mut user = User::new();
    user.shell(&format!("mkdir 'tmp/{AWKWARD}'")).succeeded();
    user.environment.push(("TMPDIR", user.path("tmp").join(AWKWARD)));
    let stats = user.ping_pong("");
    assert_eq!(stats.counters.send_wqes, 200);
    assert_eq!(Path::new(&stats.provider.unwrap()), user.bin.join("libqedr_rs.so"));
}

#[test]
fn the_other_provider_never_serves_silently() {
    let user = User::new();
    let ran = user.qedr_rs("run --emulate env -u RDMAV_DRIVERS ibv_devinfo");
    assert!(ran.code != Some(0) && ran.stderr.contains("libqedr-rdmav"), "{ran:#?}");
}

/// An outer run plays the machine that has a NIC.
#[test]
fn on_a_nic_it_checks_the_provider_before_it_starts() {
    let user = User::new();
    let on_a_nic = |outer, inner| {
        let inner = format!("env -u RDMAV_DRIVERS \"$QEDR_RS\" run {inner}");
        user.qedr_rs(&format!("run --emulate {outer} {inner}"))
    };
    on_a_nic("", "ibv_devinfo").succeeded().printed("qedr0");
    on_a_nic("--stock", "--stock ibv_devinfo").succeeded().printed("qedr0");

    fs::write(user.bin.join("libqedr_rs.so"), "not a library").unwrap();
    let ran = on_a_nic("--stock", "touch started").exited(125);
    assert!(ran.stderr.contains("serves qedr0, not qedr-rs"), "{ran:#?}");
    assert!(!user.path("started").exists());
}

#[test]
fn an_interrupt_leaves_no_process_or_file() {
    // Ctrl-C goes to the process group, and `kill` to one process.
    for (signal, target) in [(libc::SIGINT, "-"), (libc::SIGINT, ""), (libc::SIGTERM, "")] {
        let user = User::new();
        // A shell's background jobs ignore SIGINT, and this one has left the group as well.
        let script = "setsid sleep 100 & echo $$ $! > new; mv new pids; exec sleep 100";
        let mut run = user.command("env");
        run.arg("--default-signal").arg(user.bin.join("qedr-rs"));
        run.args(["run", "--emulate", "sh", "-c", script]).process_group(0);
        let mut run = run.spawn().unwrap();
        wait_until("the command starts", || user.path("pids").exists());
        assert_eq!(fs::read_dir(user.path("tmp")).unwrap().count(), 1);

        user.shell(&format!("kill -{signal} {target}{}", run.id())).succeeded();
        assert_eq!(run.wait().unwrap().signal(), Some(signal));
        for pid in fs::read_to_string(user.path("pids")).unwrap().split_whitespace() {
            assert!(!Path::new("/proc").join(pid).exists(), "process {pid} is left");
        }
        user.assert_no_temporary_file();
    }
}

/// Prints the name of each signal that it gets, and ends at SIGUSR2.
const SIGNAL_PRINTER: &str = "
    $| = 1;
    $SIG{$_} = sub { print qq($_[0]\n) } for qw(TERM INT HUP ALRM USR1 RTMIN);
    $SIG{USR2} = sub { exit };
    setpgrp if @ARGV;
    open my $file, '>', 'started';
    select undef, undef, undef, 0.01 for 1..6000";

#[test]
fn the_command_gets_each_signal_once() {
    let to_us_then_group = "kill -s NAME PID; kill -s NAME -- -PID";
    for (names, script, leaves_group) in [
        ("TERM INT HUP ALRM USR1 RTMIN", "kill -s NAME -- -PID", false),
        ("TERM ALRM RTMIN", "kill -s NAME PID", false),
        ("TERM", to_us_then_group, false),
        ("TERM", to_us_then_group, true),
    ] {
        let user = User::new();
        let mut run = user.command(user.bin.join("qedr-rs"));
        run.args(["run", "--emulate", "perl", "-e", SIGNAL_PRINTER]);
        run.args(leaves_group.then_some("leave")).process_group(0);
        let mut run = run.stdout(File::create(user.path("got")).unwrap()).spawn().unwrap();
        wait_until("the command starts", || user.path("started").exists());
        let got = || fs::read_to_string(user.path("got")).unwrap();

        let script = script.replace("PID", &run.id().to_string());
        for name in names.split(' ') {
            user.shell(&script.replace("NAME", name)).succeeded();
            wait_until("the signal arrives", || got().contains(name));
        }
        // Signals are passed on in order, so any second copy comes before this one.
        user.shell(&format!("kill -s USR2 {}", run.id())).succeeded();
        assert!(run.wait().unwrap().success());
        assert_eq!(got().replace('\n', " ").trim_end(), names, "{script}");
    }
}

#[test]
fn a_rank_that_sent_nothing_gets_one_line() {
    let user = User::new();
    let open_mpi = |local| {
        format!("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE={local}")
    };
    let (emulated, on_a_card) = ("run --emulate", "run --emulate env VARIABLES \"$QEDR_RS\" run");
    for (run, variables, is_said) in [
        (emulated, "", false),
        (emulated, &open_mpi(4), true),
        (emulated, "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=4", true),
        (emulated, "PMIX_RANK=3", true),
        (on_a_card, &open_mpi(4), false),
        (on_a_card, &open_mpi(2), true),
        (on_a_card, "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2", true),
        (on_a_card, "PMI_RANK=3 SLURM_PROCID=3 SLURM_STEP_NUM_NODES=2", true),
        (on_a_card, "SLURM_PROCID=3 SLURM_STEP_NUM_NODES=1", false),
        (on_a_card, "SLURM_PROCID=3 SLURM_JOB_NUM_NODES=2", false),
    ] {
        let script = match run.contains("VARIABLES") {
            true => format!("\"$QEDR_RS\" {}", run.replace("VARIABLES", variables)),
            false => format!("{variables} \"$QEDR_RS\" {run}"),
        };
        let ran = user.shell(&format!("{script} sh -c 'ibv_devinfo > devices; exit 7'"));
        if is_said {
            ran.refused(7, "rank 3 sent nothing on the NIC");
        } else {
            assert_eq!(ran.exited(7).stderr, "", "{script}");
        }
    }
}

#[test]
fn a_rank_that_used_the_card_gets_no_line() {
    let rank = "env SLURM_PROCID=0 SLURM_STEP_NUM_NODES=2 \"$QEDR_RS\" run 2>> said";
    let user = User::new();
    assert_eq!(user.ping_pong(rank).counters.send_wqes, 200);
    assert_eq!(fs::read_to_string(user.path("said")).unwrap(), "");
}

#[test]
fn a_static_libibverbs_gets_one_line() {
    let user = User::new();
    let source =
        "#include <infiniband/verbs.h>\nint main(void) { ibv_get_device_list(0); return 7; }";
    fs::write(user.path("list.c"), source).unwrap();
    let cc = "cc -Wall -Werror -s list.c -o";
    let archive = "-l:libibverbs.a -lnl-route-3 -lnl-3";
    user.shell(&format!("{cc} shared -libverbs; {cc} static {archive}")).succeeded();
    for command in ["./static", "timeout 60 ./static"] {
        let ran = user.qedr_rs(&format!("run --emulate {command}")).exited(7);
        let ours: Vec<_> = ran.stderr.lines().filter(|line| line.starts_with("qedr-rs")).collect();
        assert!(
            matches!(ours[..], [line] if line.contains("static has libibverbs linked statically")),
            "{ran:#?}"
        );
    }
    assert_eq!(user.qedr_rs("run --emulate ./shared").exited(7).stderr, "");
    assert_eq!(user.qedr_rs("run --emulate \"$QEDR_RS\" --version").succeeded().stderr, "");
}

/// The user's own directory has a name that `RDMAV_DRIVERS` cannot carry, and no links.
#[test]
fn env_selects_the_provider_unless_the_user_has() {
    let mut user = User::new();
    user.environment.push(("XDG_CACHE_HOME", user.path("it's a $cache*")));
    let provider_after = |start: &str, eval: &str| {
        let job = format!("unset RDMAV_DRIVERS; {start}; eval {eval}; \"$QEDR_RS\" doctor --json");
        let findings = user.qedr_rs(&format!("run --emulate sh -ec '{job}'")).json();
        findings["devices"][0]["provider"].as_str().unwrap().to_owned()
    };
    for eval in ["$(\"$QEDR_RS\" env)", "\"$(\"$QEDR_RS\" env)\""] {
        for start in [":", "export RDMAV_DRIVERS=rxe", "export IBV_DRIVERS=rxe"] {
            let provider = provider_after(start, eval);
            assert!(
                provider.contains("$cache*/") && provider.ends_with("/libqedr_rs.so"),
                "{provider}"
            );
        }
        for start in ["export RDMAV_DRIVERS=qedr", "export IBV_DRIVERS=rxe:qedr"] {
            assert!(provider_after(start, eval).contains("/libqedr-rdmav"), "{start}");
        }
    }
    user.shell("XDG_CACHE_HOME=/dev/null \"$QEDR_RS\" env --emulate").refused(1, "XDG_CACHE_HOME");
}

#[test]
fn a_dash_is_standard_output() {
    let user = User::new();
    let both = ping_pong_script("");
    let run = |option: &str| format!("run --emulate --nics 2 {option} - sh -ec '({both}) > said'");
    assert_eq!(user.qedr_rs(&run("--stats")).succeeded().json()["send_wqes"], 200);
    let records = user.qedr_rs(&run("--record")).succeeded().stdout;
    assert_eq!(records.lines().filter(|line| line.contains("\"sq_wqe\"")).count(), 200);

    // What the command prints must not get into the capture.
    let capture = format!("run --emulate --nics 2 --pcap - sh -ec '{both}' | tshark -r - -Y data");
    let ran = user.qedr_rs(&capture).succeeded();
    assert!(ran.stdout.matches("RC Send Only").count() >= 200, "{ran:#?}");
    assert!(ran.stderr.contains("100 iters"), "{ran:#?}");
    assert!(!user.path("-").exists());
}

#[test]
fn a_named_value_may_be_spelled_loosely() {
    let options = "--kernel 'NO-DPM, no_atomics' --quirk ' One-Window'";
    let findings = User::new().qedr_rs(&format!("doctor --json --emulate {options}")).json();
    let device = &findings["devices"][0];
    assert_eq!([&device["dpm"], &device["atomics"], &device["shortcuts"]["on"]], [false; 3]);
}

/// The outer run plays a card, which has no pass.
#[test]
fn a_card_without_a_pass_gets_one_line() {
    let user = User::new();
    let on_a_card = |outer: &str, setting: &str, inner: &str| {
        let inner = format!("env QEDR_RS_DOORBELLS={setting} \"$QEDR_RS\" {inner} > printed");
        user.qedr_rs(&format!("run --emulate --nics 2 {outer} {inner}"))
    };
    for command in ["run true", "env"] {
        on_a_card("", "", command)
            .refused(0, "no pass of the self-test is recorded for qedr0, qedr1");
        for (outer, setting) in [("", "fast"), ("", "stock"), ("--iwarp", "")] {
            assert_eq!(on_a_card(outer, setting, command).succeeded().stderr, "");
        }
    }
    assert_eq!(on_a_card("--stock", "", "run --stock true").succeeded().stderr, "");
}

#[test]
fn the_model_gets_the_shortcuts_unless_the_user_has_chosen_or_it_has_a_quirk() {
    let user = User::new();
    let show = "printenv QEDR_RS_DOORBELLS";
    for (script, expected) in [
        (format!("\"$QEDR_RS\" run --emulate {show}"), "fast\n"),
        (format!("\"$QEDR_RS\" run --emulate --quirk one-window {show}"), ""),
        (format!("QEDR_RS_DOORBELLS=default \"$QEDR_RS\" run --emulate {show}"), "default\n"),
        (format!("eval $(\"$QEDR_RS\" env --emulate); {show}"), "fast\n"),
        (
            format!("export QEDR_RS_DOORBELLS=stock; eval $(\"$QEDR_RS\" env --emulate); {show}"),
            "stock\n",
        ),
    ] {
        assert_eq!(user.shell(&script).stdout, expected, "{script}");
    }
}
