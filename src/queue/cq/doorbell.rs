//! What the NIC has been told of a CQ.
//!
//! A CQ's doorbell has two things: how many CQEs we have consumed, and whether the CQ is armed
//! (`doorbell_cq`, in Linux's `qedr/verbs.c`). The NIC needs the count to know which slots it may
//! write again. If it runs out of them, the CQ overflows and is useless from then on.

use qedr_hsi::{DbAggCmdSel, Le16, RdmaPwmVal32Data, RdmaPwmVal32Params};
use zerocopy::transmute;

use crate::hw::cq_ring::{CqRing, Position};
use crate::hw::doorbell::{Doorbell, Register};
use crate::os::cpu::unlikely;
use crate::queue::arming::{Arming, Trigger};

/// The part of a CQ's doorbells that does not change.
#[derive(Clone, Copy)]
struct Address(RdmaPwmVal32Data);

impl Address {
    fn new(icid: Le16, command: DbAggCmdSel) -> Self {
        let params = RdmaPwmVal32Params::default().with_agg_cmd(command);
        Self(RdmaPwmVal32Data { icid, params, ..Default::default() })
    }

    /// The fields are joined as one integer, which the compiler would not do by itself.
    #[inline(always)]
    fn word(self, consumed: u32, trigger: Trigger) -> RdmaPwmVal32Data {
        let (agg_flags, value) = (trigger.flags(), consumed.into());
        let rest = RdmaPwmVal32Data { agg_flags, value, ..Default::default() };
        let [fixed, rest]: [u64; 2] = transmute!([self.0, rest]);
        transmute!(fixed | rest)
    }
}

#[repr(C)]
pub struct CqDoorbell {
    /// The count in the last doorbell.
    reported: u32,
    /// A doorbell is due when the NIC has not heard of this many consumed CQEs.
    due_at: u32,
    pub arming: Arming,
    address: Address,
    doorbell: Doorbell<RdmaPwmVal32Data>,
    /// Where the NIC was to write next, at the latest arming.
    end_at_arming: Position,
}

impl CqDoorbell {
    /// With a `slack` of 0, each poll that consumes a CQE rings.
    pub fn new(
        doorbell: Doorbell<RdmaPwmVal32Data>,
        icid: u16,
        ring: &CqRing,
        slack: u32,
        has_shortcuts: bool,
    ) -> Self {
        // With SET, the kernel's replay of an old record can move the NIC's count back. Stock mends
        // that at its next poll. With the shortcuts we ring too seldom, so we use MAX, as the kernel
        // does for its own CQs (`qedr_create_cq`).
        let command = if has_shortcuts { DbAggCmdSel::MAX } else { DbAggCmdSel::SET };
        let mut cq = Self {
            reported: 0,
            due_at: slack.max(1),
            arming: Arming::new(has_shortcuts),
            address: Address::new(icid.into(), command),
            doorbell,
            end_at_arming: ring.head(),
        };
        cq.record(false);
        cq
    }

    /// Rings if the NIC must now hear of `head`. Returns what is left of the [slack](Self::whole_slack).
    #[inline(always)]
    pub fn ring_if_due(&mut self, ring: &CqRing, head: Position, has_backlog: bool) -> i32 {
        let consumed = self.consumed(ring, head, has_backlog);
        let unreported = consumed.wrapping_sub(self.reported);
        if unreported < self.due_at {
            return self.whole_slack() - unreported.cast_signed();
        }
        self.arming.before_doorbell(consumed, ring.slots());
        self.ring(consumed, has_backlog);
        self.whole_slack()
    }

    /// How many CQEs may be consumed after a doorbell, before anything here must be looked at again.
    #[inline(always)]
    pub fn whole_slack(&self) -> i32 {
        if self.arming.awaits_proof() { 0 } else { self.due_at.cast_signed() - 1 }
    }

    #[inline(always)]
    pub fn arm(&mut self, ring: &CqRing, head: Position, has_backlog: bool, trigger: Trigger) {
        let consumed = self.consumed(ring, head, has_backlog);
        self.end_at_arming = ring.end_of_written(head);
        self.arming.arm(trigger, consumed);
        self.ring(consumed, has_backlog);
    }

    #[inline(always)]
    pub fn count_event(&mut self, ring: &CqRing) {
        let end = self.end_at_arming;
        self.arming.read_event(|| !end.is_at_or_after(ring.head()) || ring.is_written(end));
    }

    /// The count to report. The NIC fires only for a CQE that it believes unconsumed. So while
    /// completions wait in the backlog, it hears of one fewer.
    #[inline(always)]
    fn consumed(&self, ring: &CqRing, head: Position, has_backlog: bool) -> u32 {
        let count = ring.count(head);
        if has_backlog && count != self.reported {
            unlikely();
            return count.wrapping_sub(1);
        }
        count
    }

    #[inline(always)]
    fn ring(&mut self, consumed: u32, has_backlog: bool) {
        self.reported = consumed;
        let address = self.address;
        let record = address.word(consumed, self.arming.to_record(has_backlog));
        self.doorbell.ring_recording(address.word(consumed, self.arming.to_ring()), record);
    }

    /// Follows an event. The next doorbell may be far off, and until then each recovery would arm the
    /// CQ again.
    #[inline(always)]
    pub fn record(&mut self, has_backlog: bool) {
        self.doorbell.record(self.address.word(self.reported, self.arming.to_record(has_backlog)));
    }

    pub fn spare_register(&self) -> SpareRegister {
        SpareRegister { register: self.doorbell.register().clone(), address: self.address }
    }
}

/// A way to arm a CQ whose lock is stuck, as when a signal handler has interrupted a poll.
pub struct SpareRegister {
    register: Register<RdmaPwmVal32Data>,
    address: Address,
}

impl SpareRegister {
    /// Only the NIC learns of this arming. Later doorbells do not repeat it.
    pub fn arm(&self, ring: &CqRing, trigger: Trigger) {
        let (head, has_backlog) = ring.head_and_backlog();
        let consumed = ring.count(head).wrapping_sub(has_backlog.into());
        self.register.store_and_fence(self.address.word(consumed, trigger));
    }
}
