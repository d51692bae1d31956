//! Room in a CQ for added signals.
//!
//! The program has sized its CQ for the completions that it asked for, so ours need slots beyond
//! that. Each such slot is a *credit*. A send queue is granted some, and keeps them until it is
//! destroyed. They are its *allowance*: the most added signals that it may have unpolled. So a send
//! needs no atomic instruction, unless it asks for a larger allowance.

use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::os::cpu::atomic::AtomicU32;
use crate::os::cpu::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// Enough for a ping-pong, in which a signal may be added before the last one is polled.
const FIRST_GRANT: u16 = 2;

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct CreditPool {
    free: u16,
    /// Send queues that have an allowance.
    holders: u16,
}

pub struct SignalCredits {
    pool: AtomicU32,
    total: u16,
}

impl SignalCredits {
    pub fn new(total: u16) -> Self {
        Self { pool: AtomicU32::new(transmute!(CreditPool { free: total, holders: 0 })), total }
    }

    #[inline(always)]
    pub fn granted(&self) -> u16 {
        let CreditPool { free, .. } = transmute!(self.pool.load(Relaxed));
        self.total - free
    }

    /// Returns how many more credits a queue gets that has used up its `allowance`. An allowance
    /// doubles, up to an equal share. The last eighth of the pool is kept for first grants.
    pub fn ask(&self, allowance: u16) -> u16 {
        let mut grant = 0;
        let _ = self.pool.fetch_update(AcqRel, Acquire, |word| {
            grant = 0;
            let CreditPool { free, holders } = transmute!(word);
            if free == 0 {
                return None;
            }
            let to_share = (self.total / holders.max(1)).saturating_sub(allowance);
            grant = match allowance {
                0 => free.min(FIRST_GRANT),
                _ => free.saturating_sub(self.total / 8).min(to_share).min(allowance),
            };
            let holders = holders + u16::from(allowance == 0);
            (grant > 0).then(|| transmute!(CreditPool { free: free - grant, holders }))
        });
        grant
    }

    /// The queue's CQEs must have left the ring.
    pub fn give_back(&self, allowance: u16) {
        let _ = self.pool.fetch_update(AcqRel, Acquire, |word| {
            let CreditPool { free, holders } = transmute!(word);
            let pool = || CreditPool { free: free + allowance, holders: holders - 1 };
            (allowance > 0).then(|| transmute!(pool()))
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The allowances of queues that take turns to ask, until none gets more.
    fn greedy<const QUEUES: usize>(credits: &SignalCredits) -> [u16; QUEUES] {
        let mut allowances = [0; QUEUES];
        for _ in 0..16 {
            allowances.iter_mut().for_each(|allowance| *allowance += credits.ask(*allowance));
        }
        allowances
    }

    #[test]
    fn a_late_poller_leaves_room_for_ping_pongs() {
        let credits = SignalCredits::new(224);
        assert_eq!(greedy(&credits), [196]);
        assert_eq!(greedy::<15>(&credits), [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 0]);
        assert_eq!(credits.granted(), 224);
    }

    #[test]
    fn late_pollers_share_the_pool() {
        assert_eq!(greedy(&SignalCredits::new(224)), [68, 64, 64]);
    }

    #[test]
    fn a_destroyed_queues_credits_serve_the_next() {
        let credits = SignalCredits::new(224);
        greedy::<3>(&credits).into_iter().chain([0]).for_each(|held| credits.give_back(held));
        assert_eq!(greedy(&credits), [196]);
    }

    #[test]
    fn a_cq_without_spare_slots_grants_nothing() {
        assert_eq!(greedy(&SignalCredits::new(0)), [0]);
    }
}
