//! CQs, SRQs and memory regions, and the recovery records.

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::{RingInfo, Violation};
use qedr_hsi::CQE_BYTES;
use qedr_nic::doorbell::{CQ_OFFSET, SQ_OFFSET, rq_offset};
use qedr_nic::{Access, Host, KEY_INDEX_SHIFT, QpId, Recorded, Region, Source, SrqSpec, Xrc};

use super::{Arguments, Call};
use crate::card::Owner;
use crate::dma::{PAGE_BYTES, PageList};

const MAX_CQS: usize = 16384;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Cq(u16),
    Qp(QpId),
    Srq(u16),
    Key(u32),
}

fn key(index: u64) -> u32 {
    (index as u32) << KEY_INDEX_SHIFT
}

impl Call<'_> {
    pub(super) fn map_ring(&mut self, table: u64, pages: u64) -> Result<RingInfo> {
        (pages != 0).then(|| self.slot.bus.dma.map_ring(table, pages)).ok_or(Errno::EINVAL)
    }

    pub(super) fn owner(&self, handle: u64) -> Owner {
        Owner { handle, process: self.process, notified: 0 }
    }

    pub(super) fn created(&mut self, object: Object, windows: Vec<u64>) {
        let thread = self.thread;
        self.tables().windows.insert(object, windows);
        self.tables().newest.insert(thread, object);
    }

    pub(super) fn close_windows(&mut self, object: Object) {
        for window in self.tables().windows.remove(&object).unwrap_or_default() {
            self.slot.bus.dma.unmap(window);
        }
    }

    pub(super) fn add_record(&mut self, register: u32, address: u64) {
        let (nic, tables) =
            (&mut self.firmware.nics[self.slot.nic], &mut self.firmware.tables[self.slot.nic]);
        match (tables.newest.get(&self.thread).copied(), register) {
            (Some(Object::Cq(icid)), CQ_OFFSET) => nic.set_record(Recorded::Cq(icid), address),
            (Some(Object::Qp(id)), _) if tables.qps.icid(id).is_some() => {
                tables.qps.visit(nic, id, |nic, icid| match register {
                    SQ_OFFSET => nic.set_record(Recorded::Sq(icid), address),
                    _ if register == rq_offset(self.slot.bus.iwarp) => {
                        nic.set_record(Recorded::Rq(icid), address);
                    }
                    // The model replays iWARP's second RQ doorbell by itself.
                    _ => {}
                });
            }
            _ => {}
        }
    }

    pub(super) fn add_cq(
        &mut self,
        [handle, page, most, table, pages, ..]: Arguments,
    ) -> Result<u64> {
        let slots = (most as u32).saturating_add(1);
        if pages * PAGE_BYTES < u64::from(slots) * CQE_BYTES as u64 {
            self.slot.violation(Violation::BadRing, format_args!("{pages} pages for {slots} CQEs"));
            return Err(Errno::EINVAL);
        } else if self.nic().cq_count() >= MAX_CQS {
            return Err(Errno::EINVAL);
        }
        let (ring, owner) = (self.map_ring(table, pages)?, self.owner(handle));
        let icid = self.nic().add_cq(page as usize, ring, slots);
        self.slot.card().owners.insert(Source::Cq(icid), owner);
        self.created(Object::Cq(icid), vec![ring.address]);
        Ok(icid.into())
    }

    /// Returns how many completion events it has had.
    pub(super) fn remove_cq(&mut self, icid: u16) -> Result<u64> {
        self.nic().remove_cq(icid);
        self.close_windows(Object::Cq(icid));
        Ok(self.slot.card().forget(Source::Cq(icid)).ok_or(Errno::EINVAL)?.notified.into())
    }

    pub(super) fn add_srq(
        &mut self,
        [pd, table, pages, producers, is_xrc, domain, cq, ..]: Arguments,
    ) -> Result<u64> {
        let xrc = (is_xrc != 0).then_some(Xrc { domain: domain as u32, cq: cq as u16 });
        let ring = self.map_ring(table, pages)?;
        let Some(id) = self.nic().add_srq(SrqSpec { pd: pd as u32, ring, producers, xrc }) else {
            self.slot.bus.dma.unmap(ring.address);
            return Err(Errno::EINVAL);
        };
        let owner = self.owner(id.into());
        self.slot.card().owners.insert(Source::Srq(id), owner);
        self.created(Object::Srq(id), vec![ring.address]);
        Ok(id.into())
    }

    pub(super) fn remove_srq(&mut self, id: u16) {
        self.nic().remove_srq(id);
        self.close_windows(Object::Srq(id));
        self.slot.card().forget(Source::Srq(id));
    }

    /// Returns the index of a key that allows nothing yet.
    pub(super) fn add_key(&mut self) -> Result<u64> {
        let key = self.nic().add_region(Region::default()).ok_or(Errno::EINVAL)?;
        Ok((key >> KEY_INDEX_SHIFT).into())
    }

    pub(super) fn set_key(
        &mut self,
        [index, pd, iova, length, access, table, pages_in_leaf, ..]: Arguments,
    ) {
        let skipped = iova % PAGE_BYTES;
        let pages = skipped.saturating_add(length).div_ceil(PAGE_BYTES);
        let window = self.slot.bus.dma.map(PageList { table, pages, pages_in_leaf });
        let (pd, access) = (pd as u32, Access(access as u32));
        let region = Region { pd, address: window + skipped, iova, length, access };
        self.nic().set_region(key(index), region);
        self.created(Object::Key(key(index)), vec![window]);
    }

    pub(super) fn clear_key(&mut self, index: u64) {
        self.nic().set_region(key(index), Region::default());
        self.close_windows(Object::Key(key(index)));
    }

    pub(super) fn remove_key(&mut self, index: u64) {
        self.clear_key(index);
        self.nic().remove_region(key(index));
    }
}
