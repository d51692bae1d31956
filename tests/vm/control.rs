//! The emulated kernel, held to the real one.

use qedr_tests::compile::{Built, compile};
use qedr_tests::{Emulated, Provider};

use crate::guest::{Guest, on_both_providers};

on_both_providers!(every_control_verb_answers_alike);

fn program() -> Built {
    let parts = ["control_cm.c", "control_connections.c", "control_events.c", "control_qp.c"];
    compile("control.c", &[&parts[..], &["-lrdmacm", "-libverbs"]].concat())
}

/// What some groups of the program's trials print on the emulator.
fn on_emulator(emulated: Emulated, groups: &[&str]) -> String {
    emulated.nics(2).run([&[program().path.as_str()], groups].concat()).passed().stdout
}

#[test]
fn each_event_wakes_edge_triggered_epoll_though_an_earlier_one_is_unread() {
    let groups = ["completion_events", "async_events", "connection_events"];
    for provider in Provider::BOTH {
        let printed = on_emulator(Emulated::new(provider), &groups);
        assert_eq!(printed.matches("woken 5 times in 5").count(), groups.len(), "{printed}");
    }
}

#[test]
fn a_second_wildcard_bind_to_a_port_gives_eaddrnotavail() {
    let printed = on_emulator(Emulated::ours(), &["ports_of_ids"]);
    let expected = format!("held at 0 in way 0: 0, then {} ", libc::EADDRNOTAVAIL);
    assert!(printed.contains(&expected), "{printed}");
}

#[test]
fn a_cq_fires_again_over_an_unpolled_cqe_only_with_level_arming() {
    for provider in Provider::BOTH {
        for (flags, fired) in [(&[][..], 0), (&["--level-arming"], 1)] {
            let printed = on_emulator(Emulated::new(provider).flags(flags), &["second_arming"]);
            assert!(printed.contains(&format!("the second arming fired: {fired}")), "{printed}");
        }
    }
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn level_arming_reaches_the_guests_nics() {
    let mut guest = Guest::new(Provider::Ours, "--level-arming");
    let printed = guest.run([&program().path, "second_arming"]).passed().stdout;
    assert!(printed.contains("the second arming fired: 1"), "{printed}");
}

fn every_control_verb_answers_alike(provider: Provider) {
    let program = program();
    let real = Guest::new(provider, "").run([&program.path]).passed().stdout;
    let emulated = Emulated::new(provider).nics(2).run([&program.path]).passed().stdout;

    let differences: Vec<_> = real.lines().zip(emulated.lines()).filter(|(a, b)| a != b).collect();
    assert!(real == emulated, "the real kernel's lines, and the emulator's: {differences:#?}");
    let mut ends = real.lines().filter(|line| line.contains(" ended with "));
    assert!(ends.all(|line| line.ends_with(" 0")) && real.contains("memlock ended"), "{real}");
    assert!(real.contains("the first QPs are 0xff0000 and 0xff0002"), "{real}");
    assert!(real.contains("an XRC target then gets 0xff0000"), "{real}");
    assert_eq!(real.matches("woken 5 times in 5").count(), 3, "{real}");

    let shares = |answer| real.matches(&format!("the next QP has its number: {answer}")).count();
    let expected = if provider == Provider::Ours { (0, 3) } else { (3, 0) };
    assert_eq!((shares(1), shares(0)), expected, "{real}");
}
