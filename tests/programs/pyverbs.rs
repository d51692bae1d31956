//! rdma-core's own test suite, on both providers.

mod suite;

use qedr_tests::Emulated;

use self::suite::{Suite, Verdict};

#[test]
fn ours_passes_all_that_stock_passes_and_more() {
    let suite = Suite::unpack();
    let [ours, stock] = [Emulated::ours(), Emulated::stock()]
        .map(|on| suite.run(|command| on.run(command).ended_cleanly().stderr));
    let (tests, report) =
        (&suite.tests, suite.report("pyverbs.tsv", [("ours", &ours), ("stock", &stock)]));

    let lost: Vec<_> = tests
        .iter()
        .filter(|name| stock[*name] == Verdict::Passed && ours[*name] != Verdict::Passed)
        .collect();
    assert!(lost.is_empty(), "{lost:#?}\nsee {report}");

    // The NIC has neither memory windows nor atomic writes.
    let is_extended = |name: &&String| {
        (name.contains(".test_qp_ex_") || name.ends_with("_traffic_cq_ex"))
            && name.contains("rc_")
            && !["bind_mw", "atomic_write"].iter().any(|feature| name.ends_with(feature))
    };
    let extended: Vec<_> = tests.iter().filter(is_extended).collect();
    assert!(extended.len() >= 13, "{extended:#?}");
    for name in extended {
        assert_eq!(ours[name], Verdict::Passed, "{name}");
    }
    assert!(!ours.values().any(|verdict| matches!(verdict, Verdict::Failed | Verdict::Crashed)));
}
