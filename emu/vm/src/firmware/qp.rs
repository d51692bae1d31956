//! Queue pairs.

use std::net::{Ipv4Addr, Ipv6Addr};

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config::mac;
use qedr_nic::frame::Envelope;
use qedr_nic::iwarp::{self, QpAddress};
use qedr_nic::packet::{MASK_24, MAX_PAYLOAD};
use qedr_nic::{Access, Attributes, QpId, QpSpec, Receives, Sends, Source, State};

use super::objects::Object;
use super::{Arguments, Call, Firmware};
use crate::ADDRESSES;
use crate::bus::Slot;
use crate::card::Owner;

// qed's `enum qed_rdma_qp_type` and `enum roce_mode`.
const XRC_INITIATOR: u64 = 1;
const XRC_TARGET: u64 = 2;
const ROCE_V1: u64 = 0;
const ROCE_V2_IPV4: u64 = 1;
const NO_SRQ: u64 = u64::MAX;

pub struct Qp {
    owner: Owner,
    envelope: Option<Envelope>,
}

/// The even icid of each pair. On iWARP, no QP gets the first.
pub fn icids(iwarp: bool) -> impl Iterator<Item = u16> {
    (0..).step_by(2).take(if iwarp { 1 + 7936 } else { 8192 })
}

/// `qedr` gives a GID as four numbers, and an IPv4 address as the first alone.
fn gid(mode: u64, halves: [u64; 2]) -> Ipv6Addr {
    match mode {
        ROCE_V2_IPV4 => Ipv4Addr::from_bits(halves[0] as u32).to_ipv6_mapped(),
        _ => {
            let [high, low] = halves.map(|half| u128::from(half.rotate_left(32)));
            Ipv6Addr::from_bits(high << 64 | low)
        }
    }
}

impl Call<'_> {
    fn find_qp(&mut self, id: u64) -> Result<(QpId, u16)> {
        Ok((id as QpId, self.tables().qps.icid(id as QpId).ok_or(Errno::EINVAL)?))
    }

    /// Gives the card what goes with the context that the NIC now holds at `icid`.
    fn follow_context(&mut self, icid: u16) {
        let qps = &self.firmware.tables[self.slot.nic].qps;
        let card = self.slot.card();
        card.envelopes.remove(&icid);
        match qps.holder(icid).map(|id| &qps[id]) {
            Some(Qp { owner, envelope }) => {
                card.owners.insert(Source::Qp(icid), *owner);
                card.envelopes.extend(envelope.map(|envelope| (icid, envelope)));
            }
            None => drop(card.forget(Source::Qp(icid))),
        }
    }

    /// Returns its id, and answers with its number.
    pub(super) fn add_qp(&mut self, arguments: &mut Arguments) -> Result<u64> {
        let [handle, cqe_handle, kind, pd, page, edpm_mode, domain, srq, queues @ .., _] =
            *arguments;
        let [send_cq, sq_table, sq_pages, receive_cq, rq_table, rq_pages] = queues;
        let (has_sq, has_rq) = (kind != XRC_TARGET, kind < XRC_INITIATOR && srq == NO_SRQ);
        self.tables().qps.hear_reports();
        if has_sq && sq_pages == 0 || has_rq && rq_pages == 0 || !self.tables().qps.has_free_icid()
        {
            return Err(Errno::EINVAL);
        }
        let sq = has_sq.then(|| self.slot.bus.dma.map_ring(sq_table, sq_pages));
        let rq = has_rq.then(|| self.slot.bus.dma.map_ring(rq_table, rq_pages));
        let receives = match (kind, rq) {
            (XRC_INITIATOR, _) => Receives::None,
            (XRC_TARGET, _) => Receives::Xrc { domain: domain as u32 },
            (_, Some(ring)) => Receives::Own { ring, cq: receive_cq as u16 },
            (_, None) => Receives::Shared { srq: srq as u16, cq: receive_cq as u16 },
        };
        let sends = sq.map(|ring| Sends { ring, cq: send_cq as u16 });
        let spec = QpSpec { page: page as usize, pd: pd as u32, cqe_handle, sends, receives };
        if has_sq {
            self.nic().set_edpm_mode(spec.page, edpm_mode != 0);
        }
        let qp = Qp { owner: self.owner(handle), envelope: None };
        let (Firmware { nics, tables, .. }, nic) = (&mut *self.firmware, self.slot.nic);
        let id = tables[nic].qps.create(&mut nics[nic], spec, qp).ok_or(Errno::EINVAL)?;
        self.created(Object::Qp(id), sq.iter().chain(&rq).map(|ring| ring.address).collect());
        let (_, icid) = self.find_qp(id as u64)?;
        self.follow_context(icid);
        arguments[0] = self.nic().qp_number(icid).into();
        Ok(id as u64)
    }

    pub(super) fn set_path(&mut self, arguments: Arguments) -> Result<()> {
        let [id, mode, to_mac, from_0, from_1, to_0, to_1, class, flow_label, hops, ..] = arguments;
        let ((id, _), [_, _, to_mac @ ..]) = (self.find_qp(id)?, to_mac.to_be_bytes());
        self.tables().qps[id].envelope = Some(Envelope {
            from_mac: mac(ADDRESSES[self.slot.nic]),
            to_mac,
            from: gid(mode, [from_0, from_1]),
            to: gid(mode, [to_0, to_1]),
            is_v1: mode == ROCE_V1,
            traffic_class: class as u8,
            flow_label: flow_label as u32,
            hop_limit: hops as u8,
        });
        Ok(())
    }

    pub(super) fn modify_qp(&mut self, arguments: Arguments) -> Result<()> {
        let [id, state, notify, peer_qp_number, mtu, access, rq_psn, sq_psn, rest @ ..] = arguments;
        let [timeout_ms, retry_count, rnr_retry, min_rnr_timer, max_fetches, ..] = rest;
        let (id, icid) = self.find_qp(id)?;
        let states = [
            State::Reset,
            State::Init,
            State::ReadyToReceive,
            State::ReadyToSend,
            State::Draining { notify: notify != 0 },
            State::Error,
        ];
        let state = *states.get(state as usize).ok_or(Errno::EINVAL)?;
        if self.slot.bus.iwarp {
            self.change_iwarp_state(icid, state);
            return Ok(());
        }
        let envelope = self.tables().qps[id].envelope;
        let attributes = Attributes {
            peer: envelope.map_or(Ipv6Addr::UNSPECIFIED, |envelope| envelope.to).to_canonical(),
            peer_qp_number: peer_qp_number as u32 & MASK_24,
            mtu: (mtu as u32).clamp(256, MAX_PAYLOAD as u32),
            access: Access(access as u32),
            rq_psn: rq_psn as u32 & MASK_24,
            sq_psn: sq_psn as u32 & MASK_24,
            timeout: timeout_ms.checked_ilog2().map_or(0, |log| log as u8 + 8),
            retry_count: retry_count as u8 & 7,
            rnr_retry: rnr_retry as u8 & 7,
            min_rnr_timer: min_rnr_timer as u8,
            max_fetches: max_fetches as u8,
        };
        let (Firmware { nics, tables, .. }, nic) = (&mut *self.firmware, self.slot.nic);
        tables[nic].qps.modify(&mut nics[nic], &mut self.slot, id, state, attributes);
        self.follow_context(icid);
        Ok(())
    }

    fn change_iwarp_state(&mut self, icid: u16, state: State) {
        let Firmware { nics, unpaired, .. } = self.firmware;
        let changed = QpAddress { nic: self.slot.nic, icid };
        for (QpAddress { nic, icid }, attributes) in iwarp::plan(nics, unpaired, changed, state) {
            nics[nic].modify_qp(&mut Slot { nic, bus: self.slot.bus }, icid, state, attributes);
        }
    }

    pub(super) fn has_failed(&mut self, id: u64) -> Result<u64> {
        let (id, _) = self.find_qp(id)?;
        let (Firmware { nics, tables, .. }, nic) = (&mut *self.firmware, self.slot.nic);
        if !tables[nic].qps.can_be_queried(id) {
            return Err(Errno::EINVAL);
        }
        let state = tables[nic].qps.visit(&mut nics[nic], id, |nic, icid| nic.qp_state(icid));
        Ok((state == Some(State::Error)).into())
    }

    pub(super) fn remove_qp(&mut self, id: u64) -> Result<()> {
        let (id, icid) = self.find_qp(id)?;
        let (Firmware { nics, tables, unpaired, .. }, nic) = (&mut *self.firmware, self.slot.nic);
        tables[nic].qps.destroy(&mut nics[nic], id);
        unpaired.take_if(|unpaired| *unpaired == QpAddress { nic, icid });
        self.close_windows(Object::Qp(id));
        self.follow_context(icid);
        Ok(())
    }
}
