//! The descriptors whose calls the emulator answers.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::ops::RangeInclusive;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{Gid, Uid, getegid, geteuid, getgid, getuid};

use crate::process::{Uninterrupted, lock};

/// An open file. It is dropped when the program closes it.
pub trait Node: Any + Send + Sync {
    fn read(&self, _into: &mut [u8]) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn write(&self, _bytes: &[u8]) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn ioctl(&self, _request: u32, _argument: u64) -> Result<()> {
        Err(Errno::ENOTTY)
    }

    /// Returns the address.
    fn mmap(&self, _length: usize, _flags: i32, _offset: u64) -> Result<u64> {
        Err(Errno::ENODEV)
    }

    /// Called once in a forked child, with the descriptors by which the program holds this file.
    fn forked(&self, _descriptors: &[RawFd]) {}
}

pub type Table = BTreeMap<RawFd, Arc<dyn Node>>;

pub static TABLE: Mutex<Table> = Mutex::new(Table::new());
/// Lets calls on all other descriptors pass with no lock. Linux allows this many by default.
static IN_TABLE: [AtomicBool; 1 << 20] = [const { AtomicBool::new(false) }; 1 << 20];
/// The process that the table describes. A child of `vfork` shares it, but has its own descriptors.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn in_table(descriptor: RawFd) -> &'static AtomicBool {
    &IN_TABLE[descriptor as usize % IN_TABLE.len()]
}

/// Hands `descriptor` to the program.
pub fn register(descriptor: OwnedFd, node: Arc<dyn Node>) -> RawFd {
    let descriptor = descriptor.into_raw_fd();
    OWNER.store(std::process::id(), Relaxed);
    insert(descriptor, node);
    descriptor
}

fn insert(descriptor: RawFd, node: Arc<dyn Node>) {
    let _whole = Uninterrupted::new();
    in_table(descriptor).store(true, Relaxed);
    // One that is still here was closed behind libc's back. Dropping it could need a lock we hold.
    mem::forget(lock(&TABLE).insert(descriptor, node));
}

pub fn get(descriptor: RawFd) -> Option<Arc<dyn Node>> {
    let _whole = in_table(descriptor).load(Relaxed).then(Uninterrupted::new)?;
    lock(&TABLE).get(&descriptor).cloned()
}

pub fn get_as<T: Node>(descriptor: RawFd) -> Option<Arc<T>> {
    (get(descriptor)? as Arc<dyn Any + Send + Sync>).downcast().ok()
}

fn is_owner() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// To be called before the descriptor is closed.
pub fn remove(descriptor: RawFd) {
    if in_table(descriptor).load(Relaxed) && is_owner() {
        let _whole = Uninterrupted::new();
        in_table(descriptor).store(false, Relaxed);
        let node = lock(&TABLE).remove(&descriptor);
        drop(node);
    }
}

/// To be called before these are closed.
pub fn remove_all(descriptors: RangeInclusive<u32>) {
    if is_owner() {
        let _whole = Uninterrupted::new();
        let all: Vec<_> = lock(&TABLE).keys().copied().collect();
        all.into_iter().filter(|open| descriptors.contains(&(*open as u32))).for_each(remove);
    }
}

/// To be called once `copy` is a duplicate of `original`, in place of whatever it was.
pub fn duplicate(original: RawFd, copy: RawFd) {
    let node = get(original);
    remove(copy);
    if let Some(node) = node.filter(|_| is_owner()) {
        insert(copy, node);
    }
}

/// To be called in a forked child, with a copy of the table.
pub fn inherit(table: &Table) {
    OWNER.store(std::process::id(), Relaxed);
    let mut by_node: Vec<_> = table.iter().map(|(descriptor, node)| (node, *descriptor)).collect();
    by_node.sort_by_key(|(node, _)| Arc::as_ptr(node).addr());
    for open in by_node.chunk_by(|(one, _), (other, _)| Arc::ptr_eq(one, other)) {
        open[0].0.forked(&Vec::from_iter(open.iter().map(|(_, descriptor)| *descriptor)));
    }
}

/// Keeps other threads from forking during `work`, as a child would find its locks held for ever.
pub fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    let _whole = Uninterrupted::new();
    let _table = lock(&TABLE);
    work()
}

/// Who opened a file. Linux takes commands by `write` from nobody else (`ib_safe_file_access`): not
/// from a forked child, and not from a process that has since changed its user or group.
#[derive(PartialEq)]
pub struct Opener(u32, [Uid; 2], [Gid; 2]);

impl Opener {
    pub fn current() -> Self {
        Self(std::process::id(), [getuid(), geteuid()], [getgid(), getegid()])
    }

    pub fn has_forked(&self) -> bool {
        self.0 != std::process::id()
    }

    pub fn permit_write(&self) -> Result<()> {
        if *self == Self::current() { Ok(()) } else { Err(Errno::EACCES) }
    }
}
