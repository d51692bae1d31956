//! What the NIC does when a doorbell rings.

use qedr_emu_api::config::Quirk;
use qedr_emu_api::{Count, Fault, RecordKind, Violation};
use qedr_hsi::{DPM_WINDOW_STRIDE, RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::IntoBytes;

use crate::doorbell::{Burst, Signal};
use crate::dpm::{self, Terms};
use crate::host::Host;
use crate::nic::Nic;

impl Nic {
    /// Takes the bytes of one store to a context's doorbell page.
    pub fn store(&mut self, host: &mut dyn Host, page: usize, offset: u32, bytes: &[u8]) {
        host.count(Count::DoorbellStores);
        let Some(doorbells) = self.pages.get_mut(page) else { return };
        for signal in doorbells.page.store(offset, bytes) {
            match signal {
                Signal::Sq(doorbell) => {
                    host.count(Count::SqDoorbells);
                    host.observe(RecordKind::SqDoorbell, doorbell.icid.get(), offset, bytes);
                    self.ring_sq(host, page, doorbell, None);
                }
                Signal::Rq(doorbell) => {
                    host.count(Count::RqDoorbells);
                    host.observe(RecordKind::RqDoorbell, doorbell.icid.get(), offset, bytes);
                    self.ring_rq(host, page, doorbell.icid.get(), Some(doorbell.value.get()));
                }
                Signal::Rq2(doorbell) => {
                    host.observe(RecordKind::RqDoorbell2, doorbell.icid.get(), offset, bytes);
                    self.ring_rq(host, page, doorbell.icid.get(), None);
                }
                Signal::Cq(doorbell) => {
                    host.count(Count::CqDoorbells);
                    host.observe(RecordKind::CqDoorbell, doorbell.icid.get(), offset, bytes);
                    self.ring_cq(host, page, doorbell);
                }
                Signal::Burst(burst) => self.take_burst(host, page, &burst),
                Signal::Aborted(header) => {
                    let doorbell = RdmaPwmVal16Data { icid: header.icid, value: header.prod_val };
                    self.ring_sq(host, page, doorbell, None);
                }
                Signal::Violation(violation) => {
                    let bytes = hex::encode(bytes);
                    host.violation(violation, format_args!("{bytes} stored at {offset:#x}"));
                }
            }
        }
    }

    fn take_burst(&mut self, host: &mut dyn Host, page: usize, burst: &Burst) {
        let (count, kind) = match burst.is_edpm() {
            true => (Count::Edpm, RecordKind::Edpm),
            false => (Count::Ldpm, RecordKind::Ldpm),
        };
        let Burst { window, header, body } = burst;
        let offset = u32::from(*window) * DPM_WINDOW_STRIDE as u32;
        host.count(count);
        host.observe(kind, header.icid.get(), offset, &[header.as_bytes(), body].concat());
        let doorbell = RdmaPwmVal16Data { icid: header.icid, value: header.prod_val };
        self.ring_sq(host, page, doorbell, Some(burst));
    }

    fn ring_sq(
        &mut self,
        host: &mut dyn Host,
        page: usize,
        doorbell: RdmaPwmVal16Data,
        burst: Option<&Burst>,
    ) {
        let (sq_icid, producer) = (doorbell.icid.get(), doorbell.value.get());
        let icid = sq_icid & !1;
        let qp = self.qps.get(&icid).filter(|qp| qp.connection.spec.page == page);
        if qp.and_then(|qp| qp.sq.as_ref()).is_none_or(|sq| sq.id != sq_icid) {
            return unknown_queue(host, "SQ", sq_icid);
        }
        let terms = Terms {
            address: self.address,
            offers_ldpm: self.offers_dpm,
            offers_edpm: self.offers_dpm && !self.shared.iwarp,
            edpm_mode: self.pages[page].edpm_mode,
        };
        let is_heard = self.recovery.hears(host);
        self.with_qp(host, icid, |qp, env| {
            let is_heard = is_heard && qp.hears_sq(env.shared.iwarp);
            let Some(sq) = &mut qp.sq else { return };
            let new = sq.read_up_to(env.host, producer);
            (0..new).for_each(|_| env.host.count(Count::SendWqes));
            if let Some(burst) = burst
                && let Some(request) = dpm::check(env.host, terms, &qp.connection, sq, new, burst)
                && !is_aborted(env.host)
                && is_heard
                && let Some((from_ring, _)) = sq.newest()
            {
                *from_ring = request;
            }
            if is_heard {
                sq.hear(producer);
                qp.work(env);
            }
        });
    }

    /// iWARP's second doorbell has no `producer`, and only it makes the NIC look at the RQ.
    fn ring_rq(&mut self, host: &mut dyn Host, page: usize, icid: u16, producer: Option<u16>) {
        let qp = self.qps.get(&icid).filter(|qp| qp.connection.spec.page == page);
        if qp.is_none_or(|qp| qp.rq.is_none()) {
            return unknown_queue(host, "RQ", icid);
        }
        let is_heard = self.recovery.hears(host) && self.shared.iwarp == producer.is_none();
        let announces_one = self.quirks.has(Quirk::RqDoorbellPerReceive);
        self.with_qp(host, icid, |qp, env| {
            // A responder starts at the head of the ring, whatever was rung before it existed.
            let exists = qp.hears_rq(env.shared.iwarp);
            let Some(rq) = qp.rq.as_mut().filter(|_| exists) else { return };
            let producer = match producer.unwrap_or(rq.posted()) {
                count if announces_one && count != rq.posted() => rq.posted().wrapping_add(1),
                count => count,
            };
            rq.read_up_to(env.host, producer);
            if is_heard {
                rq.hear(producer);
                qp.work(env);
            }
        });
    }

    fn ring_cq(&mut self, host: &mut dyn Host, page: usize, doorbell: RdmaPwmVal32Data) {
        let icid = doorbell.icid.get();
        let Some(cq) = self.shared.cq(icid).filter(|cq| cq.page == page) else {
            return unknown_queue(host, "CQ", icid);
        };
        cq.consume(host, doorbell);
        if self.recovery.hears(host) {
            cq.arm(host, doorbell.agg_flags);
        }
    }
}

fn is_aborted(host: &mut dyn Host) -> bool {
    let fault = [Fault::DpmOff, Fault::AbortedDpm].into_iter().find(|fault| host.strikes(*fault));
    fault.inspect(|fault| host.count_fault(*fault)).is_some()
}

fn unknown_queue(host: &mut dyn Host, kind: &str, icid: u16) {
    host.violation(Violation::UnknownQueue, format_args!("this context has no {kind} {icid}"));
}
