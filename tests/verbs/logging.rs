//! `VERBS_LOG_LEVEL` and `VERBS_LOG_FILE`.

use crate::support::*;

fn refusals() -> Body<(), ()> {
    Body::new(|()| {
        let Pair { a, .. } = Pair::new();
        let datagram = QpConfig { kind: IBV_QPT_UD, ..QpConfig::rc(&a.send_cq) };
        assert_eq!(code(a.host.pd.create_qp(&datagram)), libc::EOPNOTSUPP);
        let long = SendWr::new(1, Op::Send, [a.memory.sge(0, 257)]).inline();
        assert_eq!(a.qp.post_send(&[long]), refused(libc::EINVAL, 0));
        assert_eq!(a.post_recv(&a.receives(0..65)), refused(libc::ENOMEM, 64));
    })
}

#[track_caller]
fn assert_gives_each_reason(log: &str) {
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines.len(), 3, "{log}");
    for (line, reason) in lines.iter().zip(["RC", "inline", "full"]) {
        assert!(line.contains(reason), "{log}");
    }
}

#[test]
fn refusals_are_silent_by_default() {
    let body = refusals();
    for emulated in [ours(), ours().env("VERBS_LOG_LEVEL", "0")] {
        assert_eq!(emulated.call(&body, ()).passed().stderr, "");
    }
}

#[test]
fn a_log_level_explains_refusals_on_stderr() {
    let body = refusals();
    assert_gives_each_reason(&ours().env("VERBS_LOG_LEVEL", "1").call(&body, ()).passed().stderr);
}

#[test]
fn a_log_file_is_appended_to_in_place_of_stderr() {
    let body = refusals();
    let file = tempfile::NamedTempFile::with_prefix("verbs log ").unwrap();
    std::fs::write(&file, "earlier\n").unwrap();
    let emulated = ours().env("VERBS_LOG_LEVEL", "1").env("VERBS_LOG_FILE", file.path());
    assert_eq!(emulated.call(&body, ()).passed().stderr, "");
    assert_gives_each_reason(
        std::fs::read_to_string(file).unwrap().strip_prefix("earlier\n").unwrap(),
    );
}
