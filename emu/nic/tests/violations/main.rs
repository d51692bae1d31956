//! Each thing that hardware would drop or misread is reported by its name, and nothing else is.
//! Every other test relies on this when it asserts that the NIC saw no violation.

mod testbed;

use qedr_emu_api::RingInfo;
use qedr_emu_api::Violation::{self, *};
use qedr_emu_api::config::{Device, KernelLimit};
use qedr_hsi::*;
use qedr_nic::doorbell::{CQ_OFFSET, ROCE_RQ_OFFSET, SQ_OFFSET};
use qedr_nic::packet::{self, Opcode, Packet};
use qedr_nic::{Attributes, QpSpec, Receives, Recorded, State};
use testbed::*;

const DATA: [u8; 8] = *b"abcdefgh";

#[track_caller]
fn assert_on(mut bed: Testbed, expected: &[Violation], action: impl FnOnce(&mut Testbed)) {
    action(&mut bed);
    assert_eq!(bed.machine.violations, expected);
}

fn new(kind: Kind) -> Testbed {
    Testbed::new(kind, &Device::default())
}

#[track_caller]
fn assert_reports(expected: &[Violation], action: impl FnOnce(&mut Testbed)) {
    assert_on(new(Kind::Rc), expected, action);
}

fn send_header(prev_wqe_size: u8) -> RdmaSqCommonWqe {
    let flags = RdmaSqWqeFlags::default().with_inline_flg(true);
    RdmaSqCommonWqe { length: 8.into(), flags, wqe_size: 3, prev_wqe_size, ..Default::default() }
}

/// Writes the `nth` WQE, an inline send of [`DATA`].
fn put_send(bed: &mut Testbed, nth: u64, header: RdmaSqCommonWqe) {
    bed.put(SQ + 48 * nth, &header);
    bed.put(SQ + 48 * nth + 32, b"hgfedcba");
}

fn edpm_params() -> DbRoceDpmParams {
    let params = DbRoceDpmParams::default().with_dpm_type(DbDpmType::ROCE).with_size(2);
    params.with_opcode(RoceOpcode::SEND_ONLY).with_wqe_size(8)
}

fn begin_burst(bed: &mut Testbed, count: u16, params: DbRoceDpmParams) {
    bed.store(0, &DbRoceDpmData { icid: SQ_ICID.into(), prod_val: count.into(), params });
}

fn first_edpm(bed: &mut Testbed, params: DbRoceDpmParams, data: [u8; 8]) {
    put_send(bed, 0, send_header(0));
    begin_burst(bed, 1, params);
    bed.store(8, &data);
}

fn good_edpm(bed: &mut Testbed) {
    first_edpm(bed, edpm_params(), DATA);
}

fn cq_doorbell(command: DbAggCmdSel, value: u32) -> RdmaPwmVal32Data {
    let params = RdmaPwmVal32Params::default().with_agg_cmd(command);
    RdmaPwmVal32Data { icid: CQ_ICID.into(), params, value: value.into(), ..Default::default() }
}

fn empty_send(psn: u32) -> Packet<'static> {
    Packet { opcode: Opcode::only(packet::Kind::Send), psn, ..Packet::default() }
}

#[test]
fn good_requests_are_sent_and_not_reported() {
    assert_reports(&[], |bed| {
        good_edpm(bed);
        put_send(bed, 1, send_header(3));
        bed.ring(SQ_OFFSET, SQ_ICID, 2);
        bed.store(CQ_OFFSET, &cq_doorbell(DbAggCmdSel::SET, 0));
        let payloads = bed.machine.sent.iter().map(|sent| Packet::parse(sent).unwrap().payload);
        assert_eq!(payloads.collect::<Vec<_>>(), [DATA; 2]);
    });
}

#[test]
fn bad_stores() {
    assert_reports(&[TornDoorbell], |bed| bed.store(SQ_OFFSET, &SQ_ICID));
    assert_reports(&[TornDoorbell], |bed| bed.store(CQ_OFFSET + 4, &0_u32));
    assert_reports(&[TornDoorbell], |bed| bed.store(0, &0_u32));
    assert_reports(&[UnknownRegister], |bed| bed.ring(SQ_OFFSET + 8, SQ_ICID, 0));
    assert_reports(&[UnknownQueue], |bed| bed.ring(SQ_OFFSET, RQ_ICID, 0));
    assert_reports(&[UnknownQueue], |bed| bed.ring(ROCE_RQ_OFFSET, SQ_ICID, 0));
    assert_reports(&[MalformedDoorbell], |bed| {
        bed.store(CQ_OFFSET, &cq_doorbell(DbAggCmdSel::ADD, 0))
    });
}

#[test]
fn bad_counts() {
    assert_reports(&[ProducerWentBack], |bed| {
        good_edpm(bed);
        bed.ring(SQ_OFFSET, SQ_ICID, 0);
    });
    assert_reports(&[RingOverrun], |bed| bed.ring(SQ_OFFSET, SQ_ICID, 257));
    assert_reports(&[CqBadConsumer], |bed| bed.store(CQ_OFFSET, &cq_doorbell(DbAggCmdSel::SET, 1)));
    assert_on(new(Kind::Srq), &[SrqProducersDisagree], |bed| {
        bed.put(SRQ_PRODUCERS, &RdmaSrqProducers { sge_prod: 0.into(), wqe_prod: 1.into() });
        bed.receive(empty_send(0));
    });
}

#[test]
fn a_cq_holds_one_entry_fewer_than_its_slots() {
    for (receives, expected) in [(127, &[][..]), (128, &[CqOverrun])] {
        assert_reports(expected, |bed| {
            let flags = RdmaRqSgeFlags::default().with_num_sges(1);
            bed.put(RQ, &[RdmaRqSge { flags, ..Default::default() }; 128]);
            bed.ring(ROCE_RQ_OFFSET, RQ_ICID, 128);
            (0..receives).for_each(|psn| bed.receive(empty_send(psn)));
        });
    }
}

#[test]
fn bad_wqes() {
    let good = send_header(0);
    for (header, violation) in [
        (RdmaSqCommonWqe { wqe_size: 1, ..good }, MalformedSendWqe),
        (RdmaSqCommonWqe { wqe_size: 4, ..good }, MalformedSendWqe),
        (RdmaSqCommonWqe { req_type: RdmaSqReqType::RDMA_RD, ..good }, MalformedSendWqe),
        (RdmaSqCommonWqe { req_type: RdmaSqReqType(9), ..good }, MalformedSendWqe),
        (send_header(3), WrongPrevWqeSize),
    ] {
        assert_reports(&[violation], |bed| {
            put_send(bed, 0, header);
            bed.ring(SQ_OFFSET, SQ_ICID, 1);
        });
    }
    assert_reports(&[MalformedRecvWqe], |bed| bed.ring(ROCE_RQ_OFFSET, RQ_ICID, 1));
}

#[test]
fn bad_bursts() {
    let params = edpm_params();
    assert_reports(&[DpmBadWindow], |bed| bed.store(2 * DPM_WINDOW_STRIDE as u32, &0_u64));
    assert_reports(&[DpmStrayWord], |bed| bed.store(8, &DATA));
    assert_reports(&[DpmBadHeader], |bed| first_edpm(bed, params.with_wqe_size(9), DATA));
    assert_reports(&[DpmMismatch], |bed| first_edpm(bed, params, *b"hgfedcba"));
    assert_reports(&[DpmMismatch], |bed| first_edpm(bed, params.with_s_flg(true), DATA));
    assert_reports(&[EdpmWrongAckRequest], |bed| {
        first_edpm(bed, params.with_ack_request(true), DATA)
    });
    assert_reports(&[DpmInterrupted], |bed| {
        put_send(bed, 0, send_header(0));
        begin_burst(bed, 1, params);
        bed.ring(SQ_OFFSET, SQ_ICID, 1);
    });
    assert_reports(&[DpmOnBusyQueue], |bed| {
        good_edpm(bed);
        put_send(bed, 1, send_header(3));
        begin_burst(bed, 2, params);
        bed.store(8, &DATA);
    });
}

#[test]
fn bursts_where_there_must_be_none() {
    assert_on(new(Kind::Loopback), &[EdpmInLoopback], good_edpm);
    assert_on(new(Kind::XrcSend), &[EdpmOnXrc], good_edpm);
    let no_dpm = Device { kernel: vec![KernelLimit::NoDpm], ..Device::default() };
    assert_on(Testbed::new(Kind::Rc, &no_dpm), &[DpmNotOffered], good_edpm);
}

#[test]
fn a_dropped_doorbell_needs_a_current_record() {
    for (recorded, expected) in [(1, &[][..]), (0, &[StaleRecoveryRecord])] {
        assert_reports(expected, |bed| {
            bed.machine.drops_doorbells = true;
            bed.put(SQ_RECORD, &RdmaPwmVal16Data { icid: SQ_ICID.into(), value: recorded.into() });
            good_edpm(bed);
            bed.wait(1);
            assert_eq!(bed.machine.sent.len(), usize::from(recorded));
            bed.wait(300);
        });
    }
}

#[test]
fn a_blank_record_takes_back_the_receives_of_icid_0() {
    let blank = RdmaPwmVal16Data::default();
    let written = RdmaPwmVal16Data { icid: RQ_ICID.into(), ..blank };
    for (record, expected) in [(written, &[][..]), (blank, &[ProducerWentBack])] {
        assert_reports(expected, |bed| {
            const RQ_RECORD: u64 = SQ_RECORD + 8;
            bed.put(RQ_RECORD, &record);
            bed.nic.set_record(Recorded::Rq(RQ_ICID), RQ_RECORD);

            let receives =
                Receives::Own { ring: RingInfo { address: RQ, bytes: 4096 }, cq: CQ_ICID };
            bed.nic.add_qp(0, QpSpec { page: 0, pd: 0, cqe_handle: 8, sends: None, receives });
            bed.nic.modify_qp(&mut bed.machine, 0, State::ReadyToReceive, Attributes::default());
            let flags = RdmaRqSgeFlags::default().with_num_sges(1);
            bed.put(RQ, &RdmaRqSge { flags, ..Default::default() });
            bed.machine.drops_doorbells = true;
            bed.ring(ROCE_RQ_OFFSET, 0, 1);
            bed.wait(1);
        });
    }
}

#[test]
fn a_write_needs_its_key_its_right_and_its_bounds() {
    let last = WRITABLE.end - 8;
    for (address, key, lands) in [
        (last, WRITABLE_KEY, true),
        (last + 1, WRITABLE_KEY, false),
        (last, WRITABLE_KEY + 1, false),
        (READ_ONLY.start, 2 * WRITABLE_KEY, false),
    ] {
        let (mut bed, target) = (new(Kind::Rc), packet::Target { address, key, length: 8 });
        let opcode = Opcode::only(packet::Kind::Write);
        bed.receive(Packet {
            opcode,
            target,
            payload: &DATA,
            ack_request: true,
            ..Packet::default()
        });
        assert_eq!(bed.machine.memory[address as usize..][..8] == DATA, lands);
        assert_eq!(Packet::parse(&bed.machine.sent[0]).unwrap().syndrome.is_ack(), lands);
    }
}
