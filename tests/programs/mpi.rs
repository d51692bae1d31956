//! MPI and UCX's UCP layer, with nothing set but the choice of library. They need
//! `cargo xtask test --mpi`.

mod applications;
mod harmless;
mod job_script;
mod stack;

use std::io::{self, Write};

use qedr_emu_api::Counters;
use qedr_tests::{Emulated, Provider};

use self::stack::{
    MPICH_ON_LIBFABRIC, MPICH_ON_UCX, ON_LOOPBACK, OPEN_MPI_4_ON_LIBFABRIC, OPEN_MPI_4_UNTOLD,
    OPEN_MPI_5_ON_LIBFABRIC, OPEN_MPI_5_ON_UCX, Stack, conda, on_each_stack,
};
use crate::manual::paste;
use crate::pair::{Pair, assert_edpm_share, assert_says, searching, take_turn};

const LARGEST_PACKET: u64 = 4096;
/// What `solver.c` must move between its three ranks in each part, in bytes.
const TWO_SIDED: [(&str, u64); 2] = [("point-to-point", 15 << 20), ("collectives", 6 * 300_000)];
const ONE_SIDED: (&str, u64) = ("one-sided", 6 << 20);
const PING_PONG_MESSAGES: u64 = 3000;

#[track_caller]
fn assert_uses_nic(stack: Stack, (part, bytes): (&str, u64)) {
    let ranks = stack.solve(3, part).passed_on_nic();
    let packets: u64 = ranks.iter().map(|rank| rank.packets_sent).sum();
    assert!(packets * LARGEST_PACKET >= bytes, "{part} went another way: {ranks:#?}");
}

on_each_stack!(messages_go_by_the_nic);

fn messages_go_by_the_nic(stack: Stack) {
    for part in TWO_SIDED {
        assert_uses_nic(stack, part);
    }
    let ranks = stack.solve(2, "ping-pong").passed_on_nic();
    assert_edpm_share(&format!("{stack:?}"), &ranks, PING_PONG_MESSAGES, 80);
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn one_sided_traffic_stays_on_the_nic_where_the_manual_says() {
    let pt2pt = Stack { extra: "--mca osc pt2pt", ..OPEN_MPI_4_ON_LIBFABRIC };
    for stack in [MPICH_ON_LIBFABRIC, MPICH_ON_UCX, pt2pt] {
        assert_uses_nic(stack, ONE_SIDED);
    }
    for stack in [OPEN_MPI_5_ON_LIBFABRIC, OPEN_MPI_5_ON_UCX] {
        // As between hosts.
        Stack { extra: "--mca btl ^sm", ..stack }.solve(3, ONE_SIDED.0).passed_on_nic();
    }
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn an_mpi_that_does_not_use_the_nic_still_runs_and_each_rank_says_so() {
    // The first has been told nothing, and the second has too old a UCX. Each fails the one-sided
    // part by itself, with no emulator or setting.
    for stack in [OPEN_MPI_4_UNTOLD, stack::DEBIANS_MPICH] {
        let job = stack.solve(3, "point-to-point collectives").passed();
        for rank in 0..3 {
            let line = format!("qedr-rs: rank {rank} sent nothing on the NIC");
            assert_eq!(job.stderr.matches(&line).count(), 1, "{job:#?}");
        }
    }
}

/// Stock accepts the surplus receives that libfabric then posts, and reports the wrong buffers.
#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn long_messages_that_come_before_their_receives() {
    for stack in [OPEN_MPI_4_ON_LIBFABRIC, OPEN_MPI_5_ON_LIBFABRIC, MPICH_ON_LIBFABRIC] {
        stack.solve(2, "unexpected").passed_on_nic();
    }
    let stock = Stack { provider: Some(Provider::Stock), seconds: 10, ..OPEN_MPI_4_ON_LIBFABRIC };
    let job = stock.solve(2, "unexpected");
    // Unlike `eprintln!`, this shows though the test passes.
    writeln!(io::stderr(), "stock under MPI on libfabric: {}", job.status).unwrap();
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn tagged_messages_on_a_current_ucx() {
    let emulated = searching(Emulated::ours(), &conda("mpich").join("bin"));
    let emulated = emulated.env(ON_LOOPBACK[0].0, ON_LOOPBACK[0].1);
    // UCX must also find a GID by itself, as it does where the ports' indexes differ.
    let line = "env -u UCX_IB_GID_INDEX ucx_perftest -p PORT -t tag_lat -s 8 -w 10 -n 100";
    assert!(Pair::run(&emulated, line, "SERVER").sent().send_wqes >= 100);

    // By default UCX arms its CQs once, and never reads the event.
    let line = "env -u UCX_ADAPTIVE_PROGRESS ucx_perftest -p PORT -t tag_lat -s 8 -n 3000";
    let pair = Pair::run(&emulated, line, "SERVER");
    assert_says(&pair.client, "Final:");
    pair.assert_edpm_share("tag_lat", 6000, 90);
    for end in pair.ends() {
        let Counters { cq_doorbells, send_wqes, .. } = end.stats.counters;
        println!("tag_lat: {cq_doorbells} CQ doorbells for {send_wqes} sends");
        assert!(cq_doorbells * 4 < send_wqes, "{end}");
    }
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn the_manuals_first_command() {
    let _turn = take_turn();
    assert_eq!(paste("mpi.md", &ON_LOOPBACK), "3 ranks\n".repeat(3));
}
