//! The addresses of a port.

use rdma_core_sys::verbs::{ibv_ah_attr, ibv_context, ibv_gid_entry};

use crate::error::{Error, Result};
use crate::verbs::context::OpenContext;
use crate::verbs::kernel::library;

/// The length of the GID table, in Linux's driver and in Marvell's.
const TABLE_LENGTH: usize = 128;

/// Gives `work` the index and the GID of each entry in use, lowest index first.
///
/// # Safety
/// `context` is open.
pub unsafe fn with_table<T>(
    context: *mut ibv_context,
    work: impl FnOnce(&mut dyn Iterator<Item = (u8, [u8; 16])>) -> T,
) -> Result<T> {
    let (query, size) = (library()?.functions._ibv_query_gid_table, size_of::<ibv_gid_entry>());
    let mut table = [ibv_gid_entry::default(); TABLE_LENGTH];
    // SAFETY: the context is open, and the table comes with its length.
    let count = unsafe { query(context, table.as_mut_ptr(), TABLE_LENGTH, 0, size) };
    let unread = Error { errno: count.wrapping_neg() as i32, reason: "cannot read the GID table" };
    let entries = table.iter().take(usize::try_from(count).or(Err(unread))?);
    // SAFETY: both members of the union are plain bytes.
    Ok(work(&mut entries.map(|entry| (entry.gid_index as u8, unsafe { entry.gid.raw }))))
}

/// Whether `path` leads back to its own port, by any of the port's addresses.
pub fn is_loopback(context: OpenContext, path: &ibv_ah_attr) -> bool {
    // SAFETY: both members of the union are plain bytes, and the context is open.
    let (destination, in_table) = unsafe {
        let destination = path.grh.dgid.raw;
        let is_listed = |table: &mut dyn Iterator<Item = _>| {
            table.map(|(_, gid)| gid).any(|gid: [u8; 16]| gid == destination)
        };
        (destination, with_table(context.raw(), is_listed))
    };
    // An old kernel's table cannot be read whole if it names an interface of another namespace.
    // When even the source is in doubt, do without EDPM.
    in_table
        .unwrap_or_else(|_| context.source_gid(path).ok().is_none_or(|from| from == destination))
}
