//! Handles: what each names, which others it keeps alive, and their destruction.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::{CqInfo, Objects, QpInfo, SrqInfo};
use qedr_nic::{QpId, Source};

use super::caller::{Caller, require};
use crate::driver::events::{EventFile, Reported};
use crate::driver::{Kind, Object, Srq};
use crate::machine::Machine;

/// Stands for a handle that a command does not give.
pub const NO_HANDLE: u32 = u32::MAX;

/// Defines a method for each kind, which looks up a handle that must be of that kind.
macro_rules! lookups {
    ($($name:ident: $kind:ident -> $type:ty;)*) => {$(
        pub(super) fn $name(&mut self, handle: u32) -> Result<$type> {
            match self.kind(handle)? {
                Kind::$kind(found) => Ok(found),
                _ => Err(Errno::EINVAL),
            }
        }
    )*};
}

impl Caller<'_> {
    lookups! {
        pd: Pd -> u32;
        mr: Mr -> u32;
        cq: Cq -> u16;
        qp: Qp -> QpId;
        srq: Srq -> Srq;
        xrcd: Xrcd -> u32;
    }

    pub(super) fn kind(&mut self, handle: u32) -> Result<Kind> {
        require(handle != NO_HANDLE, Errno::EINVAL)?;
        self.context().objects.get(handle as usize).map(|object| object.kind).ok_or(Errno::ENOENT)
    }

    fn source(&mut self, kind: Kind) -> Option<Source> {
        match kind {
            Kind::Cq(icid) => Some(Source::Cq(icid)),
            Kind::Qp(id) => self.driver().qps.icid(id).map(Source::Qp),
            Kind::Srq(srq) => Some(Source::Srq(srq.id)),
            _ => None,
        }
    }

    /// Returns its handle.
    pub(super) fn add(&mut self, kind: Kind, uses: Vec<u32>) -> u32 {
        let pinned_pages = std::mem::take(&mut self.pinning);
        self.context().pinned_pages += pinned_pages;
        let objects = &mut self.context().objects;
        uses.iter().for_each(|used| objects[*used as usize].users += 1);
        objects.insert(Object { kind, uses, users: 0, pinned_pages }) as u32
    }

    /// As [`Self::add`], for an object that has events.
    pub(super) fn add_with_events(
        &mut self,
        kind: Kind,
        uses: Vec<u32>,
        user_handle: u64,
        channel: Option<Arc<EventFile>>,
    ) -> u32 {
        let owner = (self.context, self.add(kind, uses));
        let files = [channel, self.context().async_events.clone()];
        if let Some(source) = self.source(kind) {
            self.driver().listeners.add(source, owner, user_handle, files);
        }
        owner.1
    }

    /// `lookup` is the method for the kind that the command is about.
    pub(super) fn destroy<T>(
        &mut self,
        lookup: fn(&mut Self, u32) -> Result<T>,
        handle: u32,
    ) -> Result<Reported> {
        lookup(self, handle)?;
        require(self.context().objects[handle as usize].users == 0, Errno::EBUSY)?;
        if let Ok(id) = self.qp(handle) {
            self.flush_if_last_handle(id);
        }
        Ok(self.release(handle))
    }

    /// Ends an object whether or not others use it.
    pub(super) fn release(&mut self, handle: u32) -> Reported {
        let objects = &mut self.context().objects;
        let Object { kind, uses, pinned_pages, .. } = objects.remove(handle as usize);
        for used in uses {
            objects.get_mut(used as usize).into_iter().for_each(|used| used.users -= 1);
        }
        self.context().pinned_pages -= pinned_pages;
        let source = self.source(kind);
        match kind {
            Kind::Pd(id) => self.driver().pds.remove(id as usize),
            Kind::Mr(key) => self.nic().remove_region(key),
            Kind::Cq(icid) => self.nic().remove_cq(icid),
            Kind::Qp(id) => self.release_qp(id),
            Kind::Srq(srq) => self.nic().remove_srq(srq.id),
            Kind::Xrcd(id) => self.release_xrcd(id),
        }
        let owner = (self.context, handle);
        source.map(|source| self.driver().listeners.remove(source, owner)).unwrap_or_default()
    }

    pub fn cq_info(&mut self, handle: u32) -> Result<CqInfo> {
        self.cq(handle).and_then(|icid| self.nic().cq_info(icid).ok_or(Errno::EINVAL))
    }

    pub fn qp_info(&mut self, handle: u32) -> Result<QpInfo> {
        self.qp(handle)
            .and_then(|id| self.with_qp(id, |nic, icid| nic.qp_info(icid)).ok_or(Errno::EINVAL))
    }

    pub fn srq_info(&mut self, handle: u32) -> Result<SrqInfo> {
        self.srq(handle).and_then(|srq| self.nic().srq_info(srq.id).ok_or(Errno::EINVAL))
    }
}

pub fn count_objects(machine: &Machine) -> Objects {
    let mut counts = Objects { contexts: machine.contexts.len(), ..Objects::default() };
    for (_, object) in machine.contexts.iter().flat_map(|(_, context)| &context.objects) {
        *match object.kind {
            Kind::Pd(_) => &mut counts.pds,
            Kind::Mr(_) => &mut counts.mrs,
            Kind::Cq(_) => &mut counts.cqs,
            Kind::Qp(_) => &mut counts.qps,
            Kind::Srq(_) => &mut counts.srqs,
            Kind::Xrcd(_) => &mut counts.xrcds,
        } += 1;
    }
    counts
}
