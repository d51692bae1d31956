//! rdma-core's own test suite on the real driver, beside its results on the emulator.

#[path = "../programs/pyverbs/suite.rs"]
mod suite;

use qedr_emu_api::Violation;
use qedr_tests::{Emulated, Provider};

use self::suite::{Suite, Verdict};
use crate::guest::{Guest, on_both_providers};

/// For `max_cqe` entries stock takes 65,536 pages, which the driver counts in 16 bits. The NIC is
/// then given a ring of no pages.
const LARGEST_CQ: &str = "test_create_cq";

on_both_providers!(the_suite_passes_what_it_passes_on_the_emulator);

fn the_suite_passes_what_it_passes_on_the_emulator(provider: Provider) {
    let suite = Suite::unpack();
    let emulated = suite.run(|command| Emulated::new(provider).run(command).ended_cleanly().stderr);
    let real = suite.run(|command| {
        let on_qedr0 = [command, &["--dev", "qedr0", "--gid", "3"]].concat();
        let mut outcome = Guest::new(provider, "").run(on_qedr0);
        if provider == Provider::Stock {
            outcome.stats.counters.violations.remove(&Violation::BadRing);
        }
        outcome.ended_cleanly().stderr
    });
    let report = suite.report(
        &format!("pyverbs-vm-{provider:?}.tsv"),
        [("guest", &real), ("emulator", &emulated)],
    );

    let passed = |verdicts: &suite::Verdicts| -> Vec<_> {
        verdicts
            .iter()
            .filter(|(_, verdict)| **verdict == Verdict::Passed)
            .filter(|(name, _)| provider == Provider::Ours || !name.ends_with(LARGEST_CQ))
            .map(|(name, _)| name.clone())
            .collect()
    };
    assert!(passed(&real).len() >= 30, "see {report}");
    assert_eq!(passed(&real), passed(&emulated), "see {report}");
    let has_failed = |verdict: &Verdict| matches!(verdict, Verdict::Failed | Verdict::Crashed);
    assert!(provider == Provider::Stock || !real.values().any(has_failed), "see {report}");
}
