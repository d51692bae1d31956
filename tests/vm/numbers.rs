//! No QP's number is lost or shared, whether the kernel frees it at RESET or keeps it.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;
use std::{panic, thread};

use qedr_client::sys::*;
use qedr_client::{Link, Qp, connect_pair};
use qedr_emu_api::Fault;
use qedr_tests::{Body, Emulated, Provider, release_directory};

use crate::early_errors;
use crate::guest::{self, Guest};
use crate::nic::{KINDS, Nic, assert_all_work};

const KEEPS_NUMBERS: &str = "--kernel keeps-qp-numbers";
const KERNELS: [&str; 2] = ["", KEEPS_NUMBERS];
/// Linux, with a firmware that takes its time to let go of a number.
const FREES_LATE: &str = "--kernel late-qp-numbers";
/// More than any test has QPs at once.
const SAMPLE: u32 = 64;

fn on_both_kernels(body: impl Fn(&[Nic; 2])) {
    for kernel in KERNELS {
        Emulated::ours().nics(2).flags(kernel.split_whitespace()).test(|| without_leak(&body));
    }
}

/// On both kernels, and where numbers are freed late.
fn on_all_kernels(body: impl Fn(&[Nic; 2])) {
    on_both_kernels(&body);
    Emulated::ours().nics(2).flags(FREES_LATE.split_whitespace()).test(|| {
        without_leak(|nics| {
            body(nics);
            await_reports();
        });
    });
}

fn await_reports() {
    thread::sleep(Duration::from_millis(10));
}

fn without_leak(body: impl FnOnce(&[Nic; 2])) {
    let nics = Nic::both();
    body(&nics);
    assert_eq!(nics.each_ref().map(leaked), [0; 2]);
}

/// How many numbers the next QPs pass over. The model gives out every second one, from 0.
fn leaked(nic: &Nic) -> u32 {
    let qps = nic.qps(IBV_QPT_RC, SAMPLE as usize);
    qps.iter().for_each(|qp| qp.to_init(&Link::default()).unwrap());
    let numbers = BTreeSet::from_iter(qps.iter().map(Qp::number));
    assert_eq!(numbers.len(), qps.len());
    (numbers.last().unwrap() & 0xffff) / 2 + 1 - SAMPLE
}

fn reset(qp: &Qp) {
    qp.move_to(IBV_QPS_RESET).unwrap();
    assert_eq!(qp.state().unwrap(), IBV_QPS_RESET);
}

/// A QP that the firmware has known, and that is now in RESET.
fn used_qp(nic: &Nic, kind: ibv_qp_type) -> Qp {
    let qp = nic.qp(kind);
    connect_pair(&qp, &nic.qp(IBV_QPT_RC), &Link::default()).unwrap();
    qp.move_to(IBV_QPS_ERR).unwrap();
    reset(&qp);
    qp
}

fn create_and_destroy(nic: &Nic, count: usize) {
    KINDS.into_iter().for_each(|kind| (0..count).for_each(|_| drop(nic.qp(kind))));
}

/// Kills a child that holds five new RC QPs and five new XRC targets.
#[allow(unsafe_code)]
fn kill_a_holder() {
    let mut status = 0;
    // SAFETY: the child has the only thread that was at work, and does not return.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let nic = Nic::open("qedr0");
            let _held = [IBV_QPT_RC, IBV_QPT_XRC_RECV].map(|kind| nic.qps(kind, 5));
            libc::raise(libc::SIGKILL);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(libc::WTERMSIG(status), libc::SIGKILL);
}

#[test]
fn qps_that_are_never_modified_give_their_numbers_back() {
    on_both_kernels(|[nic, _]| create_and_destroy(nic, 10_000));
}

#[test]
fn a_killed_process_gives_its_numbers_back() {
    for kernel in KERNELS {
        Emulated::ours().nics(2).flags(kernel.split_whitespace()).test(|| {
            kill_a_holder();
            without_leak(|_| {});
        });
    }
}

/// Which shows that the model has the kernel's fault, and that the other tests can fail.
#[test]
fn stock_loses_numbers_on_linux_alone() {
    for (kernel, lost) in [("", [10, 13]), (KEEPS_NUMBERS, [0, 0])] {
        Emulated::stock().flags(kernel.split_whitespace()).test(|| {
            kill_a_holder();
            let nic = Nic::open("qedr0");
            let by_death = leaked(&nic);
            create_and_destroy(&nic, 1);
            assert_eq!([by_death, leaked(&nic)], lost);
        });
    }
}

#[test]
fn a_qp_destroyed_in_any_state_gives_its_number_back() {
    on_both_kernels(|[nic, _]| {
        let link = Link::default();
        for (kind, steps) in KINDS.into_iter().flat_map(|kind| (1..=3).map(move |n| (kind, n))) {
            for ending in [&[][..], &[IBV_QPS_RESET], &[IBV_QPS_ERR], &[IBV_QPS_ERR, IBV_QPS_RESET]]
            {
                let qp = nic.qp(kind);
                let itself = qp.endpoint(&link).unwrap();
                let moves: [&dyn Fn() -> _; 3] =
                    [&|| qp.to_init(&link), &|| qp.to_rtr(&itself, &link), &|| qp.to_rts(&link)];
                moves[..steps].iter().for_each(|step| step().unwrap());
                ending.iter().for_each(|state| qp.move_to(*state).unwrap());
            }
        }
    });
}

fn reuse_beside_a_new_qp(nics: &[Nic; 2]) {
    for kind in KINDS {
        let old = nics[0].qp(kind);
        for state in [None, Some(IBV_QPS_ERR), None] {
            state.inspect(|state| old.move_to(*state).unwrap());
            reset(&old);
            let between = nics[0].qp(kind);
            old.to_init(&Link::default()).unwrap();
            assert_all_work(nics, &[&old, &between, &nics[0].qp(kind)]);
        }
    }
}

#[test]
fn a_qp_of_any_kind_is_used_again_beside_new_ones() {
    on_all_kernels(reuse_beside_a_new_qp);
}

fn reuse_above_free_numbers(nics: &[Nic; 2]) {
    for creates_first in [true, false] {
        let lower = nics[0].qps(IBV_QPT_RC, 16);
        let old = nics[0].qp(IBV_QPT_RC);
        assert_all_work(nics, &[&old]);
        drop(lower);
        reset(&old);
        if !creates_first {
            old.to_init(&Link::default()).unwrap();
        }
        let new = nics[0].qps(IBV_QPT_RC, 17);
        assert_all_work(nics, &Vec::from_iter(new.iter().chain([&old])));
    }
}

#[test]
fn a_qp_is_used_again_with_lower_numbers_free() {
    on_all_kernels(reuse_above_free_numbers);
}

#[test]
fn a_qp_is_used_again_on_a_full_card() {
    on_all_kernels(|nics| {
        let all = nics[0].qps(IBV_QPT_XRC_RECV, 8191);
        let last = used_up(&nics[0]);
        assert_all_work(nics, &[&last]);
        drop(all);
    });

    fn used_up(nic: &Nic) -> Qp {
        let qp = nic.qp(IBV_QPT_RC);
        assert!(nic.xrcd.create_qp().is_err());
        qp.to_init(&Link::default()).and_then(|()| qp.move_to(IBV_QPS_ERR)).unwrap();
        reset(&qp);
        qp
    }
}

#[test]
fn threads_never_take_each_others_numbers() {
    on_all_kernels(|nics| {
        let work = || {
            Vec::from_iter((0..100).map(|turn| {
                let near = &nics[0];
                let qp =
                    if turn % 2 == 0 { near.qp(IBV_QPT_RC) } else { used_qp(near, IBV_QPT_RC) };
                reset(&qp);
                qp.to_init(&Link::default()).unwrap();
                qp
            }))
        };
        let qps = thread::scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|it| it.join()));
        let qps = qps.map(Result::unwrap);
        assert_all_work(nics, &Vec::from_iter(qps.iter().flatten()));
    });
}

/// Which shows that the option does something.
#[test]
fn a_connected_qps_number_is_freed_late_if_asked() {
    Emulated::stock().flags(FREES_LATE.split_whitespace()).test(|| {
        let nic = Nic::open("qedr0");
        let comes_back_at_once = || {
            await_reports();
            let [old, peer] = [(); 2].map(|()| nic.qp(IBV_QPT_RC));
            connect_pair(&old, &peer, &Link::default()).unwrap();
            let number = old.number();
            drop(old);
            let new = nic.qp(IBV_QPT_RC);
            new.to_init(&Link::default()).unwrap();
            new.number() == number
        };
        // A loaded machine may take longer than the firmware.
        assert!(!(0..100).all(|_| comes_back_at_once()));
        await_reports();
        assert_eq!(leaked(&nic), 0);
    });
}

/// The firmware's report comes while the other threads create QPs, so they are given the number.
#[test]
fn a_thread_that_is_given_a_claimed_number_hands_it_over() {
    on_all_kernels(|nics| {
        for kind in KINDS {
            let old = nics[0].qp(kind);
            for _ in 0..3 {
                assert_all_work(nics, &[&old]);
                reset(&old);
                let new = thread::scope(|scope| {
                    let reuse = scope.spawn(|| old.to_init(&Link::default()).unwrap());
                    let until_reused =
                        KINDS.into_iter().cycle().take_while(|_| !reuse.is_finished());
                    let others = until_reused.take(30).map(|kind| nics[0].qp(kind));
                    Vec::from_iter(others.inspect(|_| thread::sleep(Duration::from_micros(200))))
                });
                assert!(new.iter().all(|new| new.number() != old.number()));
                assert!(kind != IBV_QPT_XRC_RECV || nics[0].xrcd.open_qp(old.number()).is_ok());
            }
            assert_all_work(nics, &[&old]);
        }
    });
}

#[test]
fn creation_does_not_wait_for_another_threads_search() {
    Emulated::ours().nics(2).test(|| {
        let nics = Nic::both();
        let lost = qp_that_will_lose_its_number(&nics[0], IBV_QPT_RC);
        let pause = || thread::sleep(Duration::from_millis(100));
        thread::scope(|scope| {
            // It searches for two seconds.
            let search = scope.spawn(|| lost.to_init(&Link::default()).unwrap_err());
            pause();
            drop(KINDS.map(|kind| nics[0].qp(kind)));
            pause();
            assert!(!search.is_finished());
        });
    });
}

#[test]
fn creation_does_not_fail_because_spares_have_the_last_numbers() {
    Emulated::ours().nics(2).flags(FREES_LATE.split_whitespace()).test(|| {
        let nics = Nic::both();
        let (lower, old) = (nics[0].qp(IBV_QPT_RC), nics[0].qp(IBV_QPT_RC));
        let _rest = nics[0].qps(IBV_QPT_XRC_RECV, 8190);
        drop(lower);
        for _ in 0..5 {
            assert_all_work(&nics, &[&old]);
            reset(&old);
            thread::scope(|scope| {
                let reuse = scope.spawn(|| old.to_init(&Link::default()).unwrap());
                while !reuse.is_finished() {
                    thread::sleep(Duration::from_millis(1));
                    drop(nics[0].qp(IBV_QPT_RC));
                }
            });
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_child_forked_while_another_thread_reuses_qps_can_reuse_its_own() {
    on_all_kernels(|[nic, _]| {
        // The emulator gives out numbers in blocks, and this takes the lowest before a child can.
        assert_eq!(leaked(nic), 0);
        let reuse = |nic, kind| used_qp(nic, kind).to_init(&Link::default()).unwrap();
        let in_child = || {
            let own = Nic::open("qedr0");
            KINDS.map(|kind| used_qp(&own, kind).to_init(&Link::default()).unwrap())
        };
        // SAFETY: the child does not return.
        let fork = |_| unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                libc::_exit(panic::catch_unwind(in_child).is_err().into());
            }
            thread::sleep(Duration::from_micros(500));
            child
        };
        let children = thread::scope(|scope| {
            scope.spawn(|| KINDS.repeat(3).into_iter().for_each(|kind| reuse(nic, kind)));
            Vec::from_iter((0..8).map(fork))
        });
        for child in children {
            let mut status = 0;
            // SAFETY: the status has room.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
    });
}

/// Whether `action` needs more than `limit` of the kernel's commands.
fn takes_more_commands(limit: u64, action: impl FnOnce()) -> bool {
    let failed = || qedr_emu_api::counters().unwrap().faults.get(&Fault::FailedCommand).copied();
    let before = failed();
    qedr_emu_api::fail_command(limit + 1).unwrap();
    action();
    qedr_emu_api::fail_command(0).unwrap();
    failed() != before
}

/// Creation, INIT, a look at the GID table, RTR, RTS and destruction.
#[test]
fn a_connection_takes_as_many_commands_as_on_stock() {
    for provider in Provider::BOTH {
        Emulated::new(provider).test(|| {
            let (nic, link) = (Nic::open("qedr0"), Link::default());
            let peer = nic.qp(IBV_QPT_RC).endpoint(&link).unwrap();
            let life = || _ = nic.qp(IBV_QPT_RC).connect(&peer, &link);
            life();
            assert!(!takes_more_commands(6, life));
        });
    }
}

#[test]
fn a_command_that_fails_while_a_qp_is_created_or_destroyed_loses_no_number() {
    on_both_kernels(|[nic, _]| {
        // The last command of each life destroys the QP, and a program may try that again.
        for (kind, commands) in [(IBV_QPT_RC, 2), (IBV_QPT_XRC_RECV, 2), (IBV_QPT_XRC_SEND, 5)] {
            for nth in 1..commands {
                assert!(takes_more_commands(nth, || drop(nic.qp(kind))));
            }
        }
    });
}

#[test]
fn reset_and_destroy_cost_a_move_to_err_and_a_destroy() {
    on_both_kernels(|[nic, _]| {
        for kind in [IBV_QPT_RC, IBV_QPT_XRC_SEND] {
            let qp = nic.qp(kind);
            connect_pair(&qp, &nic.qp(IBV_QPT_RC), &Link::default()).unwrap();
            assert!(!takes_more_commands(1, || qp.move_to(IBV_QPS_RESET).unwrap()));
            assert!(!takes_more_commands(1, || drop(qp)));
        }
        let (qp, link) = (nic.qp(IBV_QPT_RC), Link::default());
        qp.to_init(&link).and_then(|()| qp.to_rtr(&qp.endpoint(&link).unwrap(), &link)).unwrap();
        assert!(!takes_more_commands(1, || qp.move_to(IBV_QPS_RESET).unwrap()));
        assert!(takes_more_commands(0, || _ = qp.state()));
    });
}

fn qp_that_will_lose_its_number(nic: &Nic, kind: ibv_qp_type) -> Qp {
    // The first reuse probes the kernel, with RESETs of its own.
    used_qp(nic, kind).to_init(&Link::default()).unwrap();
    let qp = used_qp(nic, kind);
    qedr_emu_api::take_next_freed_number(nic.pd.context().descriptor()).unwrap();
    qp
}

#[test]
fn a_qp_whose_number_another_process_takes_fails_aloud() {
    for kind in KINDS {
        Emulated::ours().nics(2).test(|| {
            let nics = Nic::both();
            let qp = qp_that_will_lose_its_number(&nics[0], kind);
            let init = || qp.to_init(&Link::default());
            for refused in [init(), qp.move_to(IBV_QPS_RESET), init()] {
                assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EBUSY));
            }
            assert_eq!(qp.state().unwrap(), IBV_QPS_RESET);
            drop(qp);
            assert_eq!(leaked(&nics[0]), 1, "the other process still has it");
        });
    }
}

#[test]
fn every_handle_of_a_target_whose_number_is_taken_fails_aloud() {
    Emulated::ours().nics(2).test(|| {
        let nics = Nic::both();
        let created = qp_that_will_lose_its_number(&nics[0], IBV_QPT_XRC_RECV);
        let opened = nics[0].xrcd.open_qp(created.number()).unwrap();
        for handle in [created, opened] {
            for refused in [handle.to_init(&Link::default()), handle.move_to(IBV_QPS_RESET)] {
                assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EBUSY));
            }
        }
        assert_eq!(leaked(&nics[0]), 1, "the other process still has it");
    });
}

#[test]
fn a_rival_does_not_make_linux_look_like_a_kernel_that_keeps_numbers() {
    for rival in [qedr_emu_api::take_next_freed_number, qedr_emu_api::borrow_freed_numbers] {
        Emulated::ours().nics(2).test(|| {
            let nics = Nic::both();
            let qp = used_qp(&nics[0], IBV_QPT_RC);
            rival(nics[0].pd.context().descriptor()).unwrap();
            qp.to_init(&Link::default()).unwrap();
            let new = nics[0].qps(IBV_QPT_RC, 4);
            assert_all_work(&nics, &Vec::from_iter(new.iter().chain([&qp])));
        });
    }
}

#[test]
fn a_command_that_fails_during_reuse_loses_no_number() {
    // A kernel that keeps numbers takes more commands to try, but no other kinds.
    for (kernel, commands) in [("", 21), (KEEPS_NUMBERS, 6)] {
        for nth in 0..commands {
            Emulated::ours().nics(2).flags(kernel.split_whitespace()).test(|| {
                without_leak(|nics| {
                    let lower = nics[0].qps(IBV_QPT_RC, 2);
                    let qp = used_qp(&nics[0], IBV_QPT_RC);
                    drop(lower);
                    assert!(takes_more_commands(nth, || _ = qp.to_init(&Link::default())));
                    qp.to_init(&Link::default()).unwrap();
                    assert_all_work(nics, &[&qp, &nics[0].qp(IBV_QPT_RC)]);
                });
            });
        }
    }
}

/// The kernel has it in INIT or ERR meanwhile.
fn stay_in_reset([nic, _]: &[Nic; 2]) {
    for qp in KINDS.into_iter().flat_map(|kind| [nic.qp(kind), used_qp(nic, kind)]) {
        reset(&qp);
        qp.modify(ibv_qp_attr::default(), 0).unwrap();
        let in_init = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
        for refused in [
            qp.move_to(IBV_QPS_ERR),
            qp.to_rtr(&qp.endpoint(&Link::default()).unwrap(), &Link::default()),
            qp.modify(in_init, IBV_QP_STATE | IBV_QP_PORT),
            qp.modify(in_init, IBV_QP_PORT),
        ] {
            assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EINVAL));
        }
        let (now, _) = qp.query(u32::MAX).unwrap();
        assert_eq!((now.qp_state, now.qp_access_flags), (IBV_QPS_RESET, 0));
    }
}

#[test]
fn a_qp_in_reset_looks_and_acts_so() {
    on_both_kernels(stay_in_reset);
}

fn share_a_target(nics: &[Nic; 2]) {
    let created = nics[0].qp(IBV_QPT_XRC_RECV);
    let opened = nics[0].xrcd.open_qp(created.number()).unwrap();
    assert_eq!(opened.state().unwrap(), IBV_QPS_RESET);
    for [user, other] in [[&opened, &created], [&created, &opened], [&opened, &created]] {
        assert_all_work(nics, &[user, &nics[0].qp(IBV_QPT_RC)]);
        assert_eq!(other.state().unwrap(), IBV_QPS_RTR);
        let latecomer = nics[0].xrcd.open_qp(created.number()).unwrap();
        assert_eq!(latecomer.state().unwrap(), IBV_QPS_RTR);
        reset(user);
    }
}

#[test]
fn any_handle_of_an_xrc_target_can_connect_it_and_reset_it() {
    on_all_kernels(share_a_target);
}

#[test]
fn the_self_test_loses_no_number_on_either_provider() {
    let command = release_directory().join("qedr-rs");
    let body = Body::new(|()| {
        let output = Command::new(command).args(["selftest", "--timeout", "60"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Nic::both().each_ref().map(leaked)
    });
    // The run itself fails, as the self-test uses both providers in it.
    let outcome = Emulated::ours().nics(2).call(&body, ());
    assert_eq!(outcome.returned, Some([0; 2]), "{outcome}");
}

fn run_fi_info() {
    for _ in 0..3 {
        let output = Command::new("fi_info").args(["-p", "verbs"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("qedr0"), "{output:?}");
    }
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn the_real_driver_loses_no_number_and_flushes_early_errors() {
    if !guest::is_inside() {
        return KERNELS.into_iter().for_each(|kernel| {
            let _ = Guest::new(Provider::Ours, kernel).repeat_test(kernel);
        });
    }
    kill_a_holder();
    if guest::argument() != KEEPS_NUMBERS {
        run_fi_info();
    }
    without_leak(|nics| create_and_destroy(&nics[0], 100));
    [reuse_beside_a_new_qp, reuse_above_free_numbers, stay_in_reset, share_a_target]
        .into_iter()
        .for_each(without_leak);
    without_leak(|nics| early_errors::drain_each(&nics[0]));
    // Which takes the port's addresses away, but for the link-local one.
    assert!(Command::new("ip").args(["link", "set", "eth0", "down"]).status().unwrap().success());
    without_leak(|nics| early_errors::drain_from_init(&nics[0]));
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn libfabric_loses_numbers_on_stock() {
    if !guest::is_inside() {
        let command = release_directory().join("qedr-rs");
        return drop(Guest::new(Provider::Stock, "").repeat_test(command.to_str().unwrap()));
    }
    let doctor = || {
        let output =
            Command::new(guest::argument()).args(["doctor", "--no-middleware"]).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    };
    assert!(doctor().contains("qedr1") && !doctor().contains("leaked"), "{}", doctor());
    run_fi_info();
    assert!(doctor().contains("QP numbers have leaked"), "{}", doctor());
    let lost = leaked(&Nic::open("qedr0"));
    println!("three runs of fi_info lost {lost} numbers");
    assert!(lost > 0);
}
