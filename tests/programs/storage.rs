//! Storage programs from Debian's packages, with checked data.
//!
//! Each runs on stock, on ours, and on ours with `QEDR_RS_INLINE=on`, and prints its shares of the
//! doorbells for `docs/storage.md`.

mod ceph;

use std::fs;
use std::process::Command;

use qedr_tests::compile::{Built, compile, output_of};
use qedr_tests::{Emulated, Outcome, Running};
use tempfile::TempDir;

use crate::pair::{Server, assert_edpm_share, assert_says};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Stock,
    Ours,
    Inline,
}

impl Way {
    fn emulated(self) -> Emulated {
        let emulated = match self {
            Self::Stock => Emulated::stock(),
            Self::Ours => Emulated::ours(),
            Self::Inline => Emulated::ours().env("QEDR_RS_INLINE", "on"),
        };
        emulated.env("PATH", qedr_tests::storage_path())
    }

    fn report(self, program: &str, outcome: &Outcome) {
        let counts = &outcome.stats.counters;
        let [edpm, ldpm] = [counts.edpm, counts.ldpm].map(|it| 100 * it / counts.send_wqes.max(1));
        println!(
            "{program}, {self:?}: {edpm}% EDPM and {ldpm}% LDPM of {} sends",
            counts.send_wqes
        );
    }

    /// For a program whose sends are nearly all small, and never flagged inline.
    #[track_caller]
    fn assert_edpm_only_with_the_setting(self, program: &str, outcome: &Outcome, sends: u64) {
        let counts = std::slice::from_ref(&outcome.stats.counters);
        match self {
            Self::Inline => assert_edpm_share(program, counts, sends, 90),
            _ => assert_eq!(counts[0].edpm, 0, "{outcome}"),
        }
    }
}

/// Makes each function, which takes a [`Way`], a test of all three.
macro_rules! in_each_way {
    ($($test:ident),*) => {$(
        mod $test {
            use crate::storage::Way;

            #[test]
            #[ignore = "needs what `cargo xtask test --storage` installs"]
            fn stock() {
                qedr_tests::unless_stock_crashes(|| super::$test(Way::Stock));
            }

            #[test]
            #[ignore = "needs what `cargo xtask test --storage` installs"]
            fn ours() {
                super::$test(Way::Ours);
            }

            #[test]
            #[ignore = "needs what `cargo xtask test --storage` installs"]
            fn inline() {
                super::$test(Way::Inline);
            }
        }
    )*};
}
use in_each_way;

in_each_way!(fio, qperf, libiscsi_against_tgt);

fn no_races() -> Built {
    compile("no_races.c", &["-shared", "-fPIC"])
}

/// Makes the first line of a program's output its process id.
const TELLING_ITS_ID: [&str; 4] = ["sh", "-c", "echo $$; exec \"$@\"", "sh"];

/// Signals a program that is [`TELLING_ITS_ID`], and not the run round it.
fn kill(signal: &str, program: &Running) {
    let pid = program.stdout().lines().next().unwrap().to_owned();
    output_of(Command::new("sh").args(["-c", "kill -s $0 $1", signal, &pid]));
}

fn fio(way: Way) {
    let shim = no_races();
    let receiving = way.emulated().env("LD_PRELOAD", &shim.path);
    // Each block holds its own offset, which the receiver checks.
    let both = "fio --name=job --thread --ioengine=rdma --port=8998 --verify=pattern \
                --verify_pattern=%o --verify_fatal=1 --verify_state_save=0";
    for bytes in [128, 4096] {
        let both = format!("{both} --bs={bytes} --size={}", 500 * bytes);
        let receiver = Server::start(&receiving, &format!("{both} --rw=read --iodepth=4"));
        let sender = format!("{both} --rw=write --do_verify=0 --verb=send --hostname=SERVER");
        let pair = receiver.serve(&way.emulated(), &sender);
        assert_says(&pair.server, "issued rwts: total=500,0,0,0");
        way.report(&format!("fio, {bytes} bytes"), &pair.client);
        if bytes == 128 {
            way.assert_edpm_only_with_the_setting("fio", &pair.client, 500);
        }
    }
}

fn qperf(way: Way) {
    let shim = no_races();
    let server = Server::start(&way.emulated().env("LD_PRELOAD", &shim.path), "qperf -lp PORT");
    // Those whose names begin with `ver` check each result.
    let tests =
        "rc_lat rc_bw rc_rdma_write_lat rc_rdma_read_lat ver_rc_fetch_add ver_rc_compare_swap";
    let pair =
        server.serve(&way.emulated(), &format!("qperf SERVER -lp PORT -cm1 -t 1 {tests} quit"));
    tests.split(' ').for_each(|test| assert_says(&pair.client, &format!("{test}:\n")));
    way.report("qperf", &pair.client);
}

fn libiscsi_against_tgt(way: Way) {
    const TARGET: &str = "iqn.2000-01.invalid:disk";
    const INITIATOR: &str = "iqn.2000-01.invalid:test";
    let (program, directory) = (compile("iser.c", &["-liscsi"]), TempDir::new().unwrap());
    let [disk, socket] = ["disk", "socket"].map(|name| directory.path().join(name));
    fs::write(&disk, vec![0; 200 * 4096]).unwrap();
    let emulated = way.emulated().env("TGT_IPC_SOCKET", socket);
    let line = "tgtd --foreground --iscsi portal=127.0.0.1:PORT --iser pool_sz_mb=128";
    let server = Server::start(&emulated.clone().under(TELLING_ITS_ID), line);
    let administer = |words: &str| {
        let outcome = emulated.run(["tgtadm"].into_iter().chain(words.split(' ')));
        assert!(outcome.status.success(), "{outcome}");
    };
    // tgtd listens on its portal before it listens to its administrator.
    let show = ["tgtadm", "--op", "show", "--mode", "system"];
    qedr_tests::wait_until(|| emulated.run(show).status.success());
    for words in [
        &format!("new --mode target --targetname {TARGET}"),
        &format!("new --mode logicalunit --lun 1 --backing-store {}", disk.display()),
        // Over iSER, tgt admits an initiator only if it is on both lists.
        "bind --mode target --initiator-address ALL",
        &format!("bind --mode target --initiator-name {INITIATOR}"),
    ] {
        administer(&format!("--lld iser --tid 1 --op {words}"));
    }

    let line = format!("{} {INITIATOR} iser://SERVER:3260/{TARGET}/1", program.path);
    let client = server.start_client(&emulated, &line).wait().passed();
    // It has no other way to stop while it has a target.
    kill("KILL", &server.run);
    let target = server.run.wait().ended_cleanly();
    assert_eq!(target.signal(), Some(libc::SIGKILL), "{target}");
    let stored = fs::read(disk).unwrap();
    assert!(stored.iter().enumerate().all(|(at, &byte)| usize::from(byte) == at % 251));
    way.report("libiscsi", &client);
    way.report("tgt", &target);
    way.assert_edpm_only_with_the_setting("libiscsi", &client, 400);
}
