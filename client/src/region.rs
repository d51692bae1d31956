//! Registered memory.

use std::io;
use std::marker::PhantomData;
use std::ptr::{copy_nonoverlapping, null_mut};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Pd;
use crate::handle::Handle;
use crate::library::verbs;
use crate::sys::*;

pub const FULL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;

/// Zeroed, page-aligned memory that the NIC may change at any time, so it is copied in and out
/// and never borrowed. Order the copies against the NIC by waiting for completions.
#[derive(Clone)]
pub struct Region(Arc<Handle<ibv_mr>>);

/// A piece of a [`Region`].
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sge<'a>(ibv_sge, PhantomData<&'a Region>);

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

struct Mapping {
    addr: usize,
    length: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its MR is gone.
        unsafe { libc::munmap(self.addr as *mut _, self.length) };
    }
}

impl Pd {
    /// Registers new memory with [`FULL_ACCESS`].
    pub fn register(&self, length: usize) -> io::Result<Region> {
        self.register_with(length, FULL_ACCESS, None)
    }

    /// Registers new memory. It is placed at `address` if that is given and free.
    pub fn register_with(
        &self,
        length: usize,
        access: u32,
        address: Option<usize>,
    ) -> io::Result<Region> {
        let hint = address.map_or(null_mut(), |address| address as *mut _);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a hint replaces no mapping. The MR depends on the PD and the new mapping.
        unsafe {
            let start = libc::mmap(hint, length, protection, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let parents = (Mapping { addr: start as usize, length }, self.clone());
            let raw = (verbs().ibv_reg_mr_iova2)(self.raw(), start, length, start as u64, access);
            Handle::adopt(raw, verbs().ibv_dereg_mr, parents).map(Region)
        }
    }
}

impl Region {
    pub fn raw(&self) -> *mut ibv_mr {
        self.0.raw()
    }

    fn mr(&self) -> &ibv_mr {
        // SAFETY: an MR's fields are fixed while it is registered.
        unsafe { &*self.raw() }
    }

    pub fn size(&self) -> usize {
        self.mr().length
    }

    pub fn lkey(&self) -> u32 {
        self.mr().lkey
    }

    pub fn rkey(&self) -> u32 {
        self.mr().rkey
    }

    fn span(&self, offset: usize, length: usize) -> *mut u8 {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.size());
        assert!(fits, "{length} bytes at {offset} are outside a region of {}", self.size());
        self.mr().addr.cast::<u8>().wrapping_add(offset)
    }

    pub fn sge(&self, offset: usize, length: usize) -> Sge<'_> {
        let addr = self.span(offset, length) as u64;
        let length = length.try_into().expect("an SGE's length has 32 bits");
        Sge(ibv_sge { addr, length, lkey: self.lkey() }, PhantomData)
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.span(offset, 0) as u64, rkey: self.rkey() }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the span is inside the mapping, to which no reference exists.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len()) }
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let source = self.span(offset, length);
        let mut bytes = vec![0; length];
        // SAFETY: the span is inside the mapping, and the vector is as long.
        unsafe { copy_nonoverlapping(source, bytes.as_mut_ptr(), length) };
        bytes
    }

    /// Reads the operand or the result of an atomic, which is in host order.
    pub fn read_u64(&self, offset: usize) -> u64 {
        // SAFETY: the span is inside the mapping.
        unsafe { self.span(offset, 8).cast::<u64>().read_unaligned() }
    }
}

impl<'a> Sge<'a> {
    /// Unregistered bytes, for an inline request.
    pub fn unregistered(bytes: &'a [u8]) -> Self {
        let length = bytes.len().try_into().expect("an SGE's length has 32 bits");
        // No MR has key 0, so the NIC can never write here.
        Self(ibv_sge { addr: bytes.as_ptr() as u64, length, lkey: 0 }, PhantomData)
    }

    /// # Safety
    /// An inline post that accepts the SGE reads the memory it names, and the NIC may write there.
    pub unsafe fn from_raw(sge: ibv_sge) -> Self {
        Self(sge, PhantomData)
    }

    pub fn raw(self) -> ibv_sge {
        self.0
    }
}

impl Remote {
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { addr: self.addr + bytes as u64, ..self }
    }
}
