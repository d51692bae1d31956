//! Which way the process's sends went. They are counted only for `QEDR_RS_STATS`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Edpm,
    Ldpm,
    SqDoorbells,
    SignalsAdded,
    // Why a send went by the plain doorbell.
    Busy,
    List,
    TooLong,
    Loopback,
    NoWindow,
    /// The kernel, the transport or a setting rules out that kind of DPM.
    Unsupported,
}

const KINDS: usize = Count::Unsupported as usize + 1;

static TOTALS: [AtomicU64; KINDS] = [const { AtomicU64::new(0) }; KINDS];

impl Count {
    #[inline(always)]
    pub(super) fn add(self, amount: u64) {
        if let Some(total) = TOTALS.get(self as usize) {
            total.fetch_add(amount, Relaxed);
        }
    }

    pub fn total(self) -> u64 {
        TOTALS.get(self as usize).map_or(0, |total| total.load(Relaxed))
    }

    pub fn clear_all() {
        TOTALS.iter().for_each(|total| total.store(0, Relaxed));
    }
}
