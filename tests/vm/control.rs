//! The emulated kernel, held to the real one.

use qedr_tests::compile::compile;
use qedr_tests::{Emulated, Provider};

use crate::guest::{Guest, on_both_providers};

on_both_providers!(every_control_verb_answers_alike);

fn every_control_verb_answers_alike(provider: Provider) {
    let program = compile(
        "control.c",
        &["control_cm.c", "control_events.c", "control_qp.c", "-lrdmacm", "-libverbs"],
    );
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
