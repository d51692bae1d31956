//! The addresses of a port.

use std::sync::Mutex;
use std::time::Instant;

use rdma_core_sys::verbs::{ibv_ah_attr, ibv_context, ibv_gid, ibv_gid_entry};

use crate::kernel::qp::PORT;
use crate::kernel::{command, library};
use crate::os::error::Result;
use crate::verbs::context::OpenContext;

type Gid = [u8; 16];

/// The length of the GID table, in Linux's driver and in Marvell's.
const TABLE_LENGTH: usize = 128;
/// A kernel that cannot give the table in one command takes milliseconds, through sysfs. So a copy
/// is trusted for this many times as long as it took to read.
const TRUSTED_FOR: u32 = 100;

/// The tables of the devices that were last connected from.
static RECENT: Mutex<[Option<Table>; 4]> = Mutex::new([const { None }; 4]);

struct Table {
    /// The address of its `ibv_device`.
    device: usize,
    expiry: Instant,
    /// On the heap, as the caller's stack may be small.
    entries: Vec<ibv_gid_entry>,
}

impl Table {
    fn contains(&self, gid: &Gid) -> bool {
        // SAFETY: both members of the union are plain bytes.
        self.entries.iter().any(|entry| unsafe { entry.gid.raw } == *gid)
    }
}

/// The index and the GID of each entry in use, each read only when it is asked for.
///
/// # Safety
/// `context` is open for as long as the result is used.
pub unsafe fn in_use(context: *mut ibv_context) -> impl Iterator<Item = (u8, Gid)> {
    let read = move |index: u8| -> Result<Gid> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and a GID is plain bytes.
        unsafe { command!(ibv_query_gid(context, PORT, index.into(), &mut gid)).map(|()| gid.raw) }
    };
    let entries = (0..TABLE_LENGTH as u8).filter_map(move |index| Some((index, read(index).ok()?)));
    entries.filter(|(_, gid)| *gid != Gid::default())
}

/// Whether `path` leads back to its own port, by any of the port's addresses. If its source GID cannot
/// be read we say so, which only rules out EDPM. If the table cannot, only the source is compared.
pub fn is_loopback(context: OpenContext, path: &ibv_ah_attr) -> bool {
    // SAFETY: both members of the union are plain bytes.
    let destination = unsafe { path.grh.dgid.raw };
    context.source_gid(path).ok().is_none_or(|source| source == destination)
        || is_in_table(context, &destination) == Some(true)
}

fn is_in_table(context: OpenContext, gid: &Gid) -> Option<bool> {
    // SAFETY: the context is open, and the field never changes.
    let (device, now) = (unsafe { (*context.raw()).device }.addr(), Instant::now());
    // It is only tried, as a forked child may have inherited it locked.
    if let Ok(recent) = RECENT.try_lock()
        && let Some(table) =
            recent.iter().flatten().find(|it| it.device == device && it.expiry > now)
    {
        return Some(table.contains(gid));
    }
    let mut entries = Vec::new();
    if entries.try_reserve_exact(TABLE_LENGTH).is_err() {
        // Which only rules out EDPM.
        return Some(true);
    }
    entries.resize(TABLE_LENGTH, ibv_gid_entry::default());
    let count = read_table(context, &mut entries)?;
    entries.truncate(count);
    let table = Table { device, expiry: now + now.elapsed() * TRUSTED_FOR, entries };
    let is_there = table.contains(gid);
    if let Ok(mut recent) = RECENT.try_lock() {
        let oldest =
            recent.iter_mut().min_by_key(|slot| slot.as_ref().map(|table| table.expiry))?;
        *oldest = Some(table);
    }
    Some(is_there)
}

/// An old kernel's table cannot be read if it names an interface of another network namespace.
fn read_table(context: OpenContext, entries: &mut [ibv_gid_entry]) -> Option<usize> {
    let (query, size) =
        (library().ok()?.functions._ibv_query_gid_table, size_of::<ibv_gid_entry>());
    // SAFETY: the context is open, and the entries come with their count.
    unsafe { query(context.raw(), entries.as_mut_ptr(), entries.len(), 0, size) }.try_into().ok()
}
