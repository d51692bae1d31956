//! `--pcap`, as read by Wireshark's dissectors.

use std::process::Command;
use std::time::Duration;

use qedr_client::{Context, Link, Op, QpConfig, RecvWr, Remote, SendWr, connect_pair};
use qedr_tests::compile::output_of;
use qedr_tests::{Body, Emulated};
use tempfile::NamedTempFile;

use crate::pair::on_both_providers;

const RC_WRITE_ONLY_WITH_IMMEDIATE: u8 = 11;
const IMMEDIATE: u32 = 0x1234_abcd;
const LENGTH: usize = 37;

on_both_providers!(tshark_decodes_writes);

fn payload() -> Vec<u8> {
    (1..).take(LENGTH).collect()
}

fn write_with_immediate(inline: bool) -> std::io::Result<Remote> {
    let end = |index| {
        let context = Context::open_index(index)?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
        std::io::Result::Ok((pd.create_qp(&QpConfig::rc(&cq))?, pd.register(4096)?, cq))
    };
    let ((sender, source, completions), (receiver, sink, _)) = (end(0)?, end(1)?);
    connect_pair(&sender, &receiver, &Link::default())?;
    receiver.post_recv(&[RecvWr::new(0, [])])?;

    source.write(0, &payload());
    let target = sink.remote(0x123);
    let write = SendWr::new(0, Op::WriteWithImm(target, IMMEDIATE), [source.sge(0, LENGTH)]);
    sender.post_send(&[if inline { write.inline() } else { write }])?;
    completions.wait(1, Duration::from_secs(60))?;
    Ok(target)
}

fn tshark_decodes_writes(emulated: &Emulated) {
    let body = Body::new(|inline| write_with_immediate(inline).unwrap());
    for by_edpm in [true, false] {
        let capture = NamedTempFile::new().unwrap();
        let mut emulated = emulated.clone().nics(2).flags(["--pcap".as_ref(), capture.path()]);
        if !by_edpm {
            emulated = emulated.flags(["--kernel", "no-dpm"]);
        }
        let outcome = emulated.call(&body, by_edpm);
        let sent = &outcome.stats.counters;
        assert_eq!([sent.edpm, sent.sq_doorbells], [by_edpm, !by_edpm].map(u64::from), "{outcome}");
        let target = outcome.value();

        let bytes: String = payload().iter().map(|byte| format!("{byte:02x}")).collect();
        let expected = [
            ("udp.dstport", "4791".into()),
            ("infiniband.bth.opcode", RC_WRITE_ONLY_WITH_IMMEDIATE.to_string()),
            ("infiniband.reth.r_key", format!("{:#010x}", target.rkey)),
            ("infiniband.reth.va", format!("{:#018x}", target.addr)),
            ("infiniband.reth.dmalen", LENGTH.to_string()),
            ("infiniband.immdt", format!("{IMMEDIATE:08x}")),
            ("infiniband.bth.padcnt", "3".into()),
            ("data.data", format!("{bytes}000000")),
        ];
        let mut tshark = Command::new("tshark");
        tshark.args(["-n", "-Y", "infiniband.reth", "-T", "fields", "-E", "occurrence=l", "-r"]);
        tshark.arg(capture.path()).args(expected.iter().flat_map(|(field, _)| ["-e", field]));
        let decoded = output_of(&mut tshark);
        let first: Vec<_> = decoded.lines().next().unwrap_or_default().split('\t').collect();
        assert_eq!(first, expected.map(|(_, value)| value));
    }
}
