//! Whether a QP's peer is on its own port.
//!
//! A *GID* is a RoCE address. A port has a table of them, with an entry or two for each IP address
//! of its network interface. A message to any of those never leaves the NIC. Before firmware
//! 8.59.1.0, such a message is lost if it goes by EDPM, and arrives only when it is sent again
//! (`release.txt`, in Marvell's driver). So a QP whose peer is in the table does not use EDPM.

use std::sync::Mutex;
use std::time::Instant;

use rdma_core_sys::verbs::{ibv_ah_attr, ibv_context, ibv_gid};
use zerocopy::IntoBytes;

use crate::kernel::qp::{KernelQp, PORT};
use crate::kernel::{command, raw};
use crate::os::error::Result;

type Gid = [u8; 16];

/// `QEDR_MAX_SGID`, in Linux's driver and in Marvell's.
const TABLE_LENGTH: u8 = 128;
/// A copy of the table is trusted for this many times as long as it took to read.
const TRUSTED_FOR: u32 = 100;

/// A context's copy of the table. It is used only on a kernel before 5.10, where reading the table
/// takes milliseconds. A later kernel is asked for each connection, so its answer is never stale.
#[derive(Default)]
pub struct GidCache(Mutex<Option<(Instant, Vec<Gid>)>>);

impl GidCache {
    /// Says yes if it cannot tell, which only rules out EDPM.
    pub fn is_loopback(&self, qp: KernelQp, path: &ibv_ah_attr) -> bool {
        // SAFETY: both members of the union are plain bytes.
        let peer = unsafe { path.grh.dgid.raw };
        match is_in_kernels_table(qp, peer) {
            Err(error) if raw::is_missing_method(error) => self.is_in_copy(qp, path, peer),
            answer => answer,
        }
        .unwrap_or(true)
    }

    fn is_in_copy(&self, qp: KernelQp, path: &ibv_ah_attr, peer: Gid) -> Result<bool> {
        // The usual loopback is to the source GID itself, which is read anew in case it is new.
        // SAFETY: the context of a live QP is open.
        if unsafe { read(qp.context(), PORT, path.grh.sgid_index) }? == peer {
            return Ok(true);
        }
        // The lock is only tried, as a forked child may have inherited it locked.
        let (mut lock, mut unshared, now) = (self.0.try_lock(), None, Instant::now());
        let copy = lock.as_deref_mut().unwrap_or(&mut unshared);
        if copy.as_ref().is_none_or(|(expiry, _)| *expiry <= now) {
            let mut gids = Vec::new();
            gids.try_reserve_exact(TABLE_LENGTH.into())?;
            gids.extend(in_use(qp).flatten().map(|(_, gid)| gid));
            *copy = Some((now + now.elapsed() * TRUSTED_FOR, gids));
        }
        Ok(copy.as_ref().is_some_and(|(_, gids)| gids.contains(&peer)))
    }
}

fn is_in_kernels_table(qp: KernelQp, gid: Gid) -> Result<bool> {
    // On the heap, as the caller's stack may be small.
    let mut room = Vec::new();
    room.try_reserve_exact(TABLE_LENGTH.into())?;
    room.resize_with(TABLE_LENGTH.into(), Default::default);
    let entries = raw::query_gid_table(qp.device_file(), &mut room)?;
    Ok(entries.iter().any(|entry| entry.gid.as_bytes() == gid))
}

/// The index and the GID of each entry that is in use. Each is read only when it is asked for.
pub fn in_use(qp: KernelQp<'_>) -> impl Iterator<Item = Result<(u8, Gid)>> {
    // SAFETY: the context of a live QP is open.
    let entry = move |index| Ok((index, unsafe { read(qp.context(), PORT, index) }?));
    (0..TABLE_LENGTH).map(entry).filter(|entry| !matches!(entry, Ok((_, gid)) if *gid == [0; 16]))
}

/// An entry that is not in use has zeros.
///
/// # Safety
/// `context` is open.
pub unsafe fn read(context: *mut ibv_context, port: u8, index: u8) -> Result<Gid> {
    let mut gid = ibv_gid::default();
    // SAFETY: the context is open, and a GID is plain bytes.
    unsafe { command!(ibv_query_gid(context, port, index.into(), &mut gid)).map(|()| gid.raw) }
}
