//! The deliberate bugs.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// The seeded properties, which hold the provider to the model.
    Model,
    /// The corpus of the `sequence` fuzzer.
    Fuzzer,
    Loom,
    Fences,
}

use Suite::*;

pub struct Mutant {
    pub bug: &'static str,
    /// Each must catch it.
    pub suites: &'static [Suite],
    /// A file, its right text, and the wrong one.
    pub edits: &'static [[&'static str; 3]],
}

pub const MUTANTS: &[Mutant] = &[
    Mutant {
        bug: "a slot is given back before the NIC knows that the CQ has room",
        suites: &[Model, Fuzzer, Loom],
        // The doorbell waits for the end of the poll.
        edits: &[
            ["src/queue/cq/room.rs", "Release);\n        self.report_if_due(head);", "Release);"],
            [
                "src/queue/cq/room.rs",
                "self.is_armed.load(Relaxed) {\n            self.report();",
                "self.is_armed.load(Relaxed) || self.is_report_due(self.head()) {\nself.report();",
            ],
            ["src/queue/cq/mod.rs", "self.common.room.report_if_armed();\n", ""],
            [
                "src/queue/cq/mod.rs",
                "self.fill(&mut poller.reader, completions)",
                "(self.fill(&mut poller.reader, completions), self.common.room.report_if_armed()).0",
            ],
            [
                "src/queue/cq/mod.rs",
                "is_unsettled(&self) -> bool {",
                "is_unsettled(&self) -> bool {\nself.common.room.report_if_armed();",
            ],
            [
                "src/queue/cq/room.rs",
                "wrapping_sub(head.count()).cast_signed() < 0",
                "wrapping_sub(head.count()) == 1 << 31",
            ],
        ],
    },
    Mutant {
        bug: "a refused QP takes its CQ's lock, as a poll would",
        suites: &[Model, Loom],
        edits: &[
            [
                "src/hw/poll_lock.rs",
                "    /// Never waits.\n",
                "pub fn barge(&self) -> Guard<'_, T> { self.lock.lock() }\n",
            ],
            [
                "src/queue/cq/mod.rs",
                "        if !matches!(self.queue, Queue::None) {",
                "if matches!(self.queue, Queue::None) { drop(self.cq.poller.barge()) } else {",
            ],
        ],
    },
    Mutant {
        bug: "an event can come between the flags of an arming and its doorbell",
        suites: &[Loom],
        edits: &[[
            "src/queue/cq/room.rs",
            "self.ring(&mut cq, self.reportable());",
            "drop(cq);\nself.ring(&mut self.doorbell.lock(), self.reportable());",
        ]],
    },
    Mutant {
        bug: "a poster reads a single-threaded CQ that another thread polls",
        suites: &[Loom],
        edits: &[[
            "src/hw/poll_lock.rs",
            "if self.may_visit() { self.lock.try_lock() } else { None }",
            "self.lock.try_lock()",
        ]],
    },
    Mutant {
        bug: "a burst follows a send that no CQE has shown finished",
        suites: &[Model],
        edits: &[[
            "src/queue/send.rs",
            "(finished == count, adds_signal)",
            "(finished >= awaited, adds_signal)",
        ]],
    },
    Mutant {
        bug: "a signal is added while the CQ is armed",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/room.rs",
            "pause == 0 && !self.is_armed.load(Relaxed)",
            "pause == 0",
        ]],
    },
    Mutant {
        bug: "an earlier arming's event ends a later arming",
        suites: &[Model],
        edits: &[["src/queue/cq/arming.rs", "cast_signed() > 0", "cast_signed() >= 0"]],
    },
    Mutant {
        bug: "a solicited-only arming takes a wider one out of the recovery record",
        suites: &[Model],
        edits: &[["src/queue/cq/arming.rs", "if !self.standing.arm() {", "{"]],
    },
    Mutant {
        bug: "a signal is added with no spare slot for it",
        suites: &[Loom],
        edits: &[["src/queue/cq/room.rs", "(in_use < slots)", "(in_use <= slots)"]],
    },
    Mutant {
        bug: "an LDPM word is not reversed",
        suites: &[Model],
        edits: &[["src/queue/wqe.rs", "high.swap_bytes()", "high"]],
    },
    Mutant {
        bug: "a received immediate is not swapped",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/decode.rs",
            "transmute!(Be32::new(imm_or_inv_rkey))",
            "imm_or_inv_rkey",
        ]],
    },
    Mutant {
        bug: "the vector shuffle reverses the whole element",
        suites: &[Model],
        edits: &[[
            "src/hw/shuffle.rs",
            "[7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8]",
            "[15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]",
        ]],
    },
    Mutant {
        bug: "a ring wraps one element early",
        suites: &[Model],
        edits: &[[
            "src/hw/ring.rs",
            "end: start.addr() + pages.bytes()",
            "end: start.addr() + pages.bytes() - ELEMENT_BYTES",
        ]],
    },
    Mutant {
        bug: "the toggle does not flip at the end of a CQ",
        suites: &[Model],
        edits: &[["src/hw/cq_ring.rs", "self.0.bytes() as u64) ^ 1)", "self.0.bytes() as u64))"]],
    },
    Mutant {
        bug: "a handle's generation is not checked",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/table.rs",
            "row.handle == handle",
            "row.handle.0 as u32 == handle.0 as u32",
        ]],
    },
    Mutant {
        bug: "counts are compared without wrapping",
        suites: &[Model],
        edits: &[[
            "src/queue/ledger.rs",
            "end.wrapping_sub(completed).wrapping_sub(1) <",
            "end > completed && end.wrapping_sub(completed).wrapping_sub(1) <",
        ]],
    },
    Mutant {
        bug: "a queue admits one request too many",
        suites: &[Model],
        edits: &[["src/queue/ledger.rs", "{ 0 } else { depth }", "{ 0 } else { depth + 1 }"]],
    },
    Mutant {
        bug: "a CQ doorbell is deferred past the slack",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/room.rs",
            "self.unreported(head) > self.slack.load(Relaxed)",
            "self.unreported(head) > self.spare() + self.spare().min(1)",
        ]],
    },
    Mutant {
        bug: "a reset keeps prev_wqe_size",
        suites: &[Model],
        edits: &[[
            "src/queue/send.rs",
            "self.go_back_to(Mark::default());",
            "self.go_back_to(Mark { tail: Tail { last_size: self.requests.tail.last_size, ..Tail::default() }, ring_offset: 0 });",
        ]],
    },
    Mutant {
        bug: "a burst leaves the recovery record stale",
        suites: &[Model],
        edits: &[[
            "src/hw/doorbell.rs",
            "still to come.\n        self.record(word);",
            "still to come.",
        ]],
    },
    Mutant {
        bug: "a request is published without release order",
        suites: &[Loom],
        edits: &[[
            "src/queue/ledger.rs",
            "self.posted.store(count, Release)",
            "self.posted.store(count, Relaxed)",
        ]],
    },
    Mutant {
        bug: "a shared CQ is polled without its lock",
        suites: &[Loom],
        edits: &[[
            "src/hw/poll_lock.rs",
            "Lock::new(value, Users::any_thread())",
            "Lock::new(value, unsafe { Users::one_thread_at_a_time() })",
        ]],
    },
    Mutant {
        bug: "a long burst has no fences inside it",
        suites: &[Fences],
        edits: &[["src/hw/doorbell.rs", "&& self.written > 0", "&& self.written > 40"]],
    },
];
