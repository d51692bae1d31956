//! A small share of the process's memlock limit.
//!
//! Memory that a NIC uses is pinned, and counts against `ulimit -l` (`ib_umem_get`). A program may
//! have sized its use to fit that limit. So what we pin only for speed stays within a small share.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The share is this fraction of the limit: 256 KiB of the usual 8 MiB, and no page of 64 KiB.
const DIVISOR: usize = 32;

/// The bytes of the share that are taken.
static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// One owner's part of the share, which goes back when this is dropped.
#[derive(Default)]
pub struct MemlockShare(AtomicUsize);

impl MemlockShare {
    /// Takes as many of `wanted` bytes as are left, in whole pages.
    pub fn take(wanted: usize, page_bytes: usize) -> Self {
        let (share, mut granted) = (limit() / DIVISOR, 0);
        let _ = TAKEN.fetch_update(Relaxed, Relaxed, |taken| {
            granted = wanted.min(share.saturating_sub(taken) / page_bytes * page_bytes);
            if granted < wanted && is_exempt() {
                granted = wanted;
            }
            Some(taken + granted)
        });
        Self(granted.into())
    }

    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn absorb(&self, other: Self) {
        self.0.fetch_add(other.0.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for MemlockShare {
    fn drop(&mut self) {
        TAKEN.fetch_sub(self.bytes(), Relaxed);
    }
}

fn limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call fills the struct.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur.try_into().unwrap_or(usize::MAX)
}

/// Whether the thread has `CAP_IPC_LOCK`. In a container's own user namespace that counts for nothing.
fn is_exempt() -> bool {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 1 << 14;
    /// `PROC_USER_INIT_INO`, the inode of the host's user namespace.
    const HOST_NAMESPACE: u64 = 0xefff_fffd;
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: version 3 takes a header of two words and fills six, the effective set first. Zeros
    // are a valid `stat`, and the path ends in NUL.
    unsafe {
        libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets);
        let mut namespace: libc::stat64 = std::mem::zeroed();
        // A kernel without user namespaces has no such file.
        sets[0] & CAP_IPC_LOCK != 0
            && (libc::stat64(c"/proc/self/ns/user".as_ptr(), &mut namespace) != 0
                || namespace.st_ino == HOST_NAMESPACE)
    }
}
