//! The deliberate bugs.

#[derive(Clone, Copy, Debug)]
pub enum Suite {
    /// The seeded properties, which hold the provider to the model.
    Model,
    /// The corpus of the `sequence` fuzzer.
    Fuzzer,
    /// Those whose names have this in them. All of them would take too long for each bug.
    Loom(&'static str),
    /// A poll that is stopped at its doorbell.
    DoorbellOrder,
    /// The fences in the release build's machine code, and its `membarrier` calls.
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
        suites: &[Loom("control::")],
        edits: &[["src/queue/pair.rs", "self.resets().wrapping_add(1)", "self.resets()"]],
    },
    Mutant {
        bug: "a batch goes on while a RESET that races it has the queue",
        suites: &[Loom("control::")],
        edits: &[["src/os/lock.rs", "self.has_membarrier, THREAD)", "self.has_membarrier, 0)"]],
    },
    Mutant {
        bug: "an XRC SRQ gets the CQEs of one whose destruction races it for the id",
        suites: &[Loom("control::")],
        edits: &[["src/queue/teardown.rs", "sweep(cq, Patience::Long)?;", ""]],
    },
    Mutant {
        bug: "an XRC SRQ loses its row to one whose destruction races it for the id",
        suites: &[Loom("control::")],
        edits: &[[
            "src/queue/teardown.rs",
            "close(&self.cq, &mut state, self.row);",
            "let id = row.handle.0 as u16;\nlet number = state.table.xrc_row(id).unwrap_or(self.row);\nclose(&self.cq, &mut state, number);",
        ]],
    },
    Mutant {
        bug: "an SRQ loses room when a QP's destruction races a poll",
        suites: &[Loom("control::")],
        edits: &[["src/queue/teardown.rs", "Queue::LeavingSrq(ledger.clone())", "Queue::Gone"]],
    },
    Mutant {
        bug: "a poll that follows an arming has no fence before it counts the older requests",
        suites: &[Fences],
        edits: &[["src/queue/cq/poll.rs", "fence(SeqCst);", ""]],
    },
    Mutant {
        bug: "a poster that races a poll takes no second look at the head",
        suites: &[Loom("look_ahead::")],
        edits: &[["src/queue/idle.rs", "position.is_at_or_after(ring.head())", "true"]],
    },
    Mutant {
        bug: "a request from before an arming is evidence, if it followed an earlier one",
        suites: &[Loom("arming::")],
        edits: &[["src/queue/cq/poll.rs", "seen_arming != arming.serial", "seen_arming == 0"]],
    },
    Mutant {
        bug: "an arming or a control verb takes a CQ from a poll with no fence",
        suites: &[Loom("arming::")],
        edits: &[["src/os/lock.rs", "fence(SeqCst)", ""]],
    },
    Mutant {
        bug: "a lock is seized from plain stores with no fence",
        suites: &[Loom("arming::")],
        edits: &[["src/os/lock.rs", "heavy_fence()", ""]],
    },
    Mutant {
        bug: "a lock is seized from plain stores with a fence on one CPU alone",
        suites: &[Fences],
        edits: &[["src/os/lock.rs", "heavy_fence()", "fence(SeqCst)"]],
    },
    Mutant {
        bug: "a slot is given back at once, though the CQ's slack is used up",
        suites: &[Loom("hand_offs::")],
        edits: &[["src/queue/cq/poll.rs", "Publish::AfterDoorbell", "Publish::AtOnce"]],
    },
    Mutant {
        bug: "a slot is given back before the NIC knows that the CQ has room",
        suites: &[DoorbellOrder],
        edits: &[[
            "src/queue/cq/poll.rs",
            "state.slack_left = state.doorbell.ring_if_due(",
            "state.table.publish_progress();\nstate.slack_left = state.doorbell.ring_if_due(",
        ]],
    },
    Mutant {
        bug: "a refused QP takes its CQ's lock, as a poll would",
        suites: &[Loom("control::")],
        edits: &[[
            "src/queue/teardown.rs",
            "seize(Patience::Long)?.table.take_row",
            "lock(Patience::Long)?.table.take_row",
        ]],
    },
    Mutant {
        bug: "an event can come between the flags of an arming and its doorbell",
        suites: &[Loom("arming::")],
        edits: &[
            [
                "src/queue/cq/doorbell.rs",
                "arm(trigger, consumed);",
                "arm(trigger, consumed);\nself.reported = consumed;\nreturn;",
            ],
            [
                "src/queue/cq/doorbell.rs",
                "pub fn spare_register",
                "pub fn tell(&mut self) { self.ring(self.reported, false) }\npub fn spare_register",
            ],
            [
                "src/queue/cq/events.rs",
                "if armed.is_err()",
                "_ = self.lock_from_any_thread(|state| state.doorbell.tell());\nif armed.is_err()",
            ],
        ],
    },
    Mutant {
        bug: "a poll ignores an event in the mailbox",
        suites: &[Loom("mailbox::")],
        edits: &[["src/queue/cq/poll.rs", "mailbox.has_event()", "mailbox.has_event() && false"]],
    },
    Mutant {
        bug: "an arming ignores an event in the mailbox",
        suites: &[Loom("mailbox::")],
        edits: &[[
            "src/queue/cq/events.rs",
            "move |state| {\n                self.collect_event(state);",
            "move |state| {",
        ]],
    },
    Mutant {
        bug: "the mailbox is left open when a CQ gets hidden CQEs",
        suites: &[Loom("mailbox::")],
        edits: &[["src/queue/cq/events.rs", "self.mailbox.close_if_empty();", ""]],
    },
    Mutant {
        bug: "an event opens the mailbox of a CQ that has hidden CQEs",
        suites: &[Loom("mailbox::")],
        edits: &[["src/queue/cq/events.rs", "!state.doorbell.arming.has_hidden_cqes", "true"]],
    },
    Mutant {
        bug: "a burst follows a send that no CQE has shown finished",
        suites: &[Model],
        edits: &[[
            "src/queue/idle.rs",
            "finished == tail",
            "finished == tail || finished == last_signal",
        ]],
    },
    Mutant {
        bug: "a signal is added while the CQ is armed",
        suites: &[Model],
        edits: &[[
            "src/queue/cq/events.rs",
            "self.welcome_added_signals(false);\n        match",
            "match",
        ]],
    },
    Mutant {
        bug: "an earlier arming's event ends a later arming",
        suites: &[Model],
        edits: &[["src/queue/arming.rs", "self.possible_events == 0 && has_new_cqe()", "true"]],
    },
    Mutant {
        bug: "a solicited-only arming takes a wider one out of the recovery record",
        suites: &[Model],
        edits: &[["src/queue/arming.rs", "self.widest.max(trigger)", "trigger"]],
    },
    Mutant {
        bug: "a signal is added with no spare slot for it",
        suites: &[Loom("look_ahead::")],
        edits: &[["src/queue/idle.rs", "grant > 0", "true"]],
    },
    Mutant {
        bug: "an LDPM word is not reversed",
        suites: &[Model],
        edits: &[["src/queue/burst.rs", "high.swap_bytes()", "high"]],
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
            "src/hw/reverse.rs",
            "[7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8]",
            "[15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]",
        ]],
    },
    Mutant {
        bug: "a ring wraps one element early",
        suites: &[Model],
        edits: &[[
            "src/hw/work_ring.rs",
            "start.addr() + pages.bytes()",
            "start.addr() + pages.bytes() - ELEMENT_BYTES",
        ]],
    },
    Mutant {
        bug: "the toggle does not flip at the end of a CQ",
        suites: &[Model],
        edits: &[["src/hw/cq_ring.rs", "self.lap.wrapping_add(1)", "self.lap"]],
    },
    Mutant {
        bug: "a handle's generation is not checked",
        suites: &[Model],
        edits: &[
            [
                "src/queue/cq/table.rs",
                "row).filter(|row| row.handle == name.handle",
                "row).filter(|row| row.handle.0 as u32 == name.handle.0 as u32",
            ],
            [
                "src/queue/cq/table.rs",
                "row.handle == name.handle",
                "row.handle.0 as u32 == name.handle.0 as u32",
            ],
        ],
    },
    Mutant {
        bug: "counts are compared without wrapping",
        suites: &[Model],
        edits: &[[
            "src/queue/ledger.rs",
            "self.previous().since(start) < end.since(start)",
            "start.get() < self.get() && self.get() <= end.get()",
        ]],
    },
    Mutant {
        bug: "a queue admits one request too many",
        suites: &[Model, Fuzzer],
        edits: &[["src/queue/ledger.rs", ">= limit", "> limit || limit == 0"]],
    },
    Mutant {
        bug: "a CQ doorbell is deferred past the slack",
        suites: &[Model],
        edits: &[["src/queue/cq/doorbell.rs", "slack.max(1)", "2 * slack + 1"]],
    },
    Mutant {
        bug: "a reset keeps prev_wqe_size",
        suites: &[Model],
        edits: &[[
            "src/queue/send.rs",
            "(Tail::default(), 0)",
            "(Tail { last_size: self.tail.last_size, ..Tail::default() }, 0)",
        ]],
    },
    Mutant {
        bug: "a burst leaves the recovery record stale",
        suites: &[Model],
        edits: &[["src/hw/doorbell.rs", "self.record(word);", ""]],
    },
    Mutant {
        bug: "a request is published without release order",
        suites: &[Loom("hand_offs::")],
        edits: &[["src/queue/ledger.rs", "store(index.0, Release)", "store(index.0, Relaxed)"]],
    },
    Mutant {
        bug: "a lock that threads share is taken with plain stores",
        suites: &[Loom("hand_offs::")],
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
