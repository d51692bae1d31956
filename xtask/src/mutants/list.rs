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
        bug: "a batch outlives a RESET that races it",
        suites: &[Loom],
        edits: &[["src/queue/pair.rs", "poster.lose_batch();", ""]],
    },
    Mutant {
        bug: "a batch goes on while a RESET that races it has the queue",
        suites: &[Loom],
        edits: &[[
            "src/os/lock.rs",
            "self.control.load(Acquire) != 0",
            "self.control.load(Acquire) & NO_MEMBARRIER != 0",
        ]],
    },
    Mutant {
        bug: "an XRC SRQ gets the CQEs of one whose destruction races it for the id",
        suites: &[Loom],
        edits: &[[
            "src/queue/cq/binding.rs",
            "binding.has_stale_cqes = close(cq, &mut state, binding.index).is_some();",
            "",
        ]],
    },
    Mutant {
        bug: "an XRC SRQ loses its row to one whose destruction races it for the id",
        suites: &[Loom],
        edits: &[[
            "src/queue/cq/binding.rs",
            "QueueIndex::XrcSrq(id) => is_own(id)",
            "QueueIndex::XrcSrq(id) => is_own(id) || true",
        ]],
    },
    Mutant {
        bug: "an SRQ loses room when a QP's destruction races a poll",
        suites: &[Loom],
        edits: &[["src/queue/cq/binding.rs", "row.queue = Queue::LeavingSrq(srq.clone());", ""]],
    },
    Mutant {
        bug: "a poll that races an arming has no fence before it counts the older requests",
        suites: &[Loom],
        // Either of the two is enough, as each doorbell has fences of its own.
        edits: &[
            ["src/queue/cq/slow_poll.rs", "fence(SeqCst);", ""],
            [
                "src/queue/cq/state.rs",
                "self.arming.load(Acquire)",
                "self.arming.load(std::sync::atomic::Ordering::Relaxed)",
            ],
        ],
    },
    Mutant {
        bug: "a poster that races a poll takes no second look at the head",
        suites: &[Loom],
        edits: &[["src/queue/cq/look_ahead.rs", "return ring.head() <= position;", "return true;"]],
    },
    Mutant {
        bug: "evidence of an earlier arming spends a later one that races it",
        suites: &[Loom],
        edits: &[["src/queue/cq/arming.rs", "if self.status() == status {", "{"]],
    },
    Mutant {
        bug: "a request from before an arming is evidence, if it followed an earlier one",
        suites: &[Loom],
        edits: &[[
            "src/queue/cq/slow_poll.rs",
            "row.witness.0 != arming",
            "row.witness.0 == Status::default()",
        ]],
    },
    Mutant {
        bug: "an arming or a control verb takes a CQ from a poll with no fence",
        suites: &[Loom],
        edits: &[[
            "src/os/lock.rs",
            "fence(SeqCst);\n        let mut is_fenced",
            "let mut is_fenced",
        ]],
    },
    Mutant {
        bug: "a slot is given back before the NIC knows that the CQ has room",
        suites: &[Loom],
        edits: &[
            ["src/queue/cq/slow_poll.rs", "self.state.report(self.cq);", ""],
            [
                "src/queue/cq/slow_poll.rs",
                "(false, row.next_withheld);\n        }",
                "(false, row.next_withheld);\n}\nself.state.report(self.cq);",
            ],
        ],
    },
    Mutant {
        bug: "a refused QP takes its CQ's lock, as a poll would",
        suites: &[Loom],
        edits: &[[
            "src/queue/cq/binding.rs",
            "seize().table.take_index()",
            "lock().table.take_index()",
        ]],
    },
    Mutant {
        bug: "an event can come between the flags of an arming and its doorbell",
        suites: &[Loom],
        edits: &[
            [
                "src/queue/cq/doorbell.rs",
                "self.ring(consumed, has_backlog);\n    }\n\n    pub fn read_event",
                "}\npub fn read_event",
            ],
            [
                "src/queue/cq/doorbell.rs",
                "    fn ring(",
                "pub fn tell(&mut self) { self.ring(self.reported, false) }\nfn ring(",
            ],
            [
                "src/queue/cq/doorbell.rs",
                "self.arming.arm(",
                "self.reported = consumed;\nself.arming.arm(",
            ],
            [
                "src/queue/cq/mod.rs",
                "doorbell.arm(&cq.ring, solicited_only));",
                "doorbell.arm(&cq.ring, solicited_only));\ncq.with_doorbell(CqDoorbell::tell);",
            ],
        ],
    },
    Mutant {
        bug: "a burst follows a send that no CQE has shown finished",
        suites: &[Model],
        edits: &[[
            "src/queue/send.rs",
            "if hw_cons == count {",
            "if hw_cons == count || hw_cons == self.last_signaled.get() {",
        ]],
    },
    Mutant {
        bug: "a signal is added while the CQ is armed",
        suites: &[Model],
        edits: &[["src/queue/cq/arming.rs", "self.is_sleeper || is_held", "self.is_sleeper"]],
    },
    Mutant {
        bug: "an earlier arming's event ends a later arming",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/arming.rs",
            "self.unanswered == 0 && written != self.written_at",
            "true",
        ]],
    },
    Mutant {
        bug: "a solicited-only arming takes a wider one out of the recovery record",
        suites: &[Model],
        edits: &[["src/queue/cq/arming.rs", "if !self.widest.arm() {", "{"]],
    },
    Mutant {
        bug: "a signal is added with no spare slot for it",
        suites: &[Loom],
        edits: &[
            ["src/queue/cq/look_ahead.rs", "0 => return Some(false),", ""],
            ["src/queue/cq/look_ahead.rs", " || !cq.credits.has_free()", ""],
        ],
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
            "src/queue/cq/completion.rs",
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
        edits: &[["src/hw/cq_ring.rs", "self.bytes as u64) ^ TOGGLE)", "self.bytes as u64))"]],
    },
    Mutant {
        bug: "a handle's generation is not checked",
        suites: &[Model],
        edits: &[
            [
                "src/queue/cq/table.rs",
                "|row| row.handle == handle",
                "|row| row.handle.0 as u32 == handle.0 as u32",
            ],
            [
                "src/queue/cq/table.rs",
                "is_xrc || row.handle == handle",
                "is_xrc || row.handle.0 as u32 == handle.0 as u32",
            ],
        ],
    },
    Mutant {
        bug: "counts are compared without wrapping",
        suites: &[Model],
        edits: &[[
            "src/queue/ledger.rs",
            "count.wrapping_sub(1).wrapping_sub(start) < end.wrapping_sub(start)",
            "start < count && count <= end",
        ]],
    },
    Mutant {
        bug: "a queue admits one request too many",
        suites: &[Model, Fuzzer],
        edits: &[[
            "src/queue/ledger.rs",
            "outstanding >= admits",
            "outstanding > admits || admits == 0",
        ]],
    },
    Mutant {
        bug: "a CQ doorbell is deferred past the slack",
        suites: &[Model],
        edits: &[["src/queue/cq/doorbell.rs", ">= slack.max(1)", "> 2 * slack"]],
    },
    Mutant {
        bug: "a reset keeps prev_wqe_size",
        suites: &[Model],
        edits: &[[
            "src/queue/send.rs",
            "self.go_back_to(Mark::default());",
            "self.go_back_to(Mark { tail: Tail { last_size: self.tail.last_size, ..Tail::default() }, ring_offset: 0 });",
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
            "self.0.store(count, Release)",
            "self.0.store(count, Relaxed)",
        ]],
    },
    Mutant {
        bug: "a lock that threads share is taken with plain stores",
        suites: &[Loom],
        edits: &[[
            "src/os/lock.rs",
            "UNKNOWN: Flag = Flag::new(0)",
            "UNKNOWN: Flag = Flag::new(1)",
        ]],
    },
    Mutant {
        bug: "a long burst has no fences inside it",
        suites: &[Fences],
        edits: &[["src/hw/doorbell.rs", "&& self.written > 0", "&& self.written > 40"]],
    },
];
