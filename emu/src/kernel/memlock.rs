//! Pinning the program's memory, within its memlock limit.

use std::fs;
use std::sync::Once;

use nix::Result;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::utsname::uname;
use qedr_emu_api::{RingInfo, Violation};

use super::caller::{Caller, require};
use crate::process::complain;
use crate::process::memory::{self, PAGE_BYTES};

impl Caller<'_> {
    /// Fails as `ib_umem_get` does. The pages count from now on, for the next object to be added.
    pub(super) fn pin(&mut self, address: u64, length: u64, writable: bool) -> Result<()> {
        let end = address.checked_add(length).ok_or(Errno::EINVAL)?;
        let pages = end.div_ceil(PAGE_BYTES) - address / PAGE_BYTES;
        let held = self.machine.contexts.iter().map(|(_, context)| context.pinned_pages);
        check_limit(held.sum::<u64>() + self.pinning + pages)?;
        require(pages != 0, Errno::EINVAL)?;
        // An empty range in the middle of a page pins that page.
        memory::pin(address, length.max(1), writable)?;
        self.pinning += pages;
        Ok(())
    }

    /// Linux would accept a ring that is not `least` bytes of whole pages, and the NIC would then
    /// use memory around it.
    pub(super) fn pin_ring(&mut self, address: u64, bytes: u64, least: u64) -> Result<RingInfo> {
        self.pin(address, bytes, true)?;
        if !(address | bytes).is_multiple_of(PAGE_BYTES) || bytes < least {
            self.violation(Violation::BadRing, format_args!("{bytes} bytes at {address:#x}"));
            return Err(Errno::EINVAL);
        }
        Ok(RingInfo { address, bytes })
    }
}

fn check_limit(pages: u64) -> Result<()> {
    static EXPLAINED: Once = Once::new();
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    if limit != 0 && pages <= limit / PAGE_BYTES || is_default(limit) || may_lock_any() {
        return Ok(());
    }
    EXPLAINED.call_once(|| {
        let kib = limit >> 10;
        complain(format_args!(
            "the memlock limit of {kib} KiB (ulimit -l) stops a verb, as on a card"
        ));
    });
    Err(if limit == 0 { Errno::EPERM } else { Errno::ENOMEM })
}

/// A machine with a card has its limit lifted, which takes root. The emulator must need none, so
/// it disregards a limit that nobody chose.
fn is_default(limit: u64) -> bool {
    let is_before_5_16 = || {
        let release = uname().map(|name| name.release().to_string_lossy().into_owned());
        let release = release.unwrap_or_default();
        release.split('.').map_while(|number| number.parse::<u32>().ok()).lt([5, 16])
    };
    limit == 8 << 20 || limit == 64 << 10 && is_before_5_16()
}

fn may_lock_any() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:\t"));
    let effective = effective.and_then(|bits| u64::from_str_radix(bits, 16).ok());
    effective.is_some_and(|bits| bits & CAP_IPC_LOCK != 0)
}
