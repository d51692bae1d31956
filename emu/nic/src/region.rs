//! Memory regions, and DMA through their keys.

use std::ops::Range;

use slab::Slab;

use crate::host::Host;
use crate::packet::Target;

pub const MAX_REGIONS: usize = 131_070;
pub const KEY_INDEX_SHIFT: u32 = 8;

/// Rights, with the bits of the verbs API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    pub const LOCAL_READ: Self = Self(0);
    pub const LOCAL_WRITE: Self = Self(1);
    pub const REMOTE_WRITE: Self = Self(2);
    pub const REMOTE_READ: Self = Self(4);
    pub const REMOTE_ATOMIC: Self = Self(8);

    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    pub pd: u32,
    /// Where it is in the host's memory.
    pub address: u64,
    /// What requests call its first byte.
    pub iova: u64,
    pub length: u64,
    pub access: Access,
}

/// A key, a bound or a right was wrong, or the memory is gone.
#[derive(Clone, Copy, Debug)]
pub struct Denied;

#[derive(Default)]
pub struct Regions(Slab<Region>);

impl Regions {
    /// Returns the key. Index 0 is reserved, and a freed key is issued again unchanged.
    pub fn add(&mut self, region: Region) -> Option<u32> {
        (self.0.len() < MAX_REGIONS).then(|| (self.0.insert(region) as u32 + 1) << KEY_INDEX_SHIFT)
    }

    pub fn set(&mut self, key: u32, region: Region) {
        if let Some(old) = index(key).and_then(|index| self.0.get_mut(index)) {
            *old = region;
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Region> {
        self.0.iter_mut().map(|(_, region)| region)
    }

    pub fn remove(&mut self, key: u32) {
        index(key).and_then(|index| self.0.try_remove(index));
    }

    /// The buffer's address in the host's memory. An empty buffer needs no key.
    pub fn translate(&self, pd: u32, buffer: Target, wanted: Access) -> Result<u64, Denied> {
        if buffer.length == 0 {
            return Ok(0);
        }
        let region = index(buffer.key).and_then(|index| self.0.get(index)).ok_or(Denied)?;
        let start = buffer.address.checked_sub(region.iova).ok_or(Denied)?;
        let fits = start.checked_add(buffer.length.into()).is_some_and(|end| end <= region.length);
        let allowed = fits && region.pd == pd && region.access.allows(wanted);
        allowed.then(|| region.address + start).ok_or(Denied)
    }

    /// Reads from `offset` in a list of local buffers, which must be long enough.
    pub fn gather(
        &self,
        host: &dyn Host,
        pd: u32,
        buffers: &[Target],
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), Denied> {
        pieces(buffers, offset, into.len()).try_for_each(|(buffer, skip, range)| {
            let address = self.translate(pd, buffer, Access::LOCAL_READ)?;
            host.read(address + skip, &mut into[range]).map_err(|_| Denied)
        })
    }

    /// Writes from `offset` in a list of local buffers, which must be long enough.
    pub fn scatter(
        &self,
        host: &mut dyn Host,
        pd: u32,
        buffers: &[Target],
        offset: u32,
        from: &[u8],
    ) -> Result<(), Denied> {
        pieces(buffers, offset, from.len()).try_for_each(|(buffer, skip, range)| {
            let address = self.translate(pd, buffer, Access::LOCAL_WRITE)?;
            host.write(address + skip, &from[range]).map_err(|_| Denied)
        })
    }
}

pub fn total_length(buffers: &[Target]) -> u64 {
    buffers.iter().map(|buffer| u64::from(buffer.length)).sum()
}

fn index(key: u32) -> Option<usize> {
    let index = (key >> KEY_INDEX_SHIFT).checked_sub(1)?;
    key.is_multiple_of(1 << KEY_INDEX_SHIFT).then_some(index as usize)
}

/// Each buffer that a transfer touches, the bytes of it to skip, and its share of the transfer.
fn pieces(
    buffers: &[Target],
    offset: u32,
    length: usize,
) -> impl Iterator<Item = (Target, u64, Range<usize>)> {
    let wanted = u64::from(offset)..u64::from(offset) + length as u64;
    let mut end = 0;
    buffers.iter().filter_map(move |&buffer| {
        let start = end;
        end += u64::from(buffer.length);
        let (from, to) = (start.max(wanted.start), end.min(wanted.end));
        let share = || (from - wanted.start) as usize..(to - wanted.start) as usize;
        (from < to).then(|| (buffer, from - start, share()))
    })
}
