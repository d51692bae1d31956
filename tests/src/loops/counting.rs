//! Counts a loop's instructions and fences, by running its verbs one instruction at a time.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io::Result;
use std::ptr::slice_from_raw_parts_mut;

use qedr_client::Context;
use serde::{Deserialize, Serialize};

use super::{Loop, Probe, Program, Verb};
use crate::ring::doorbell_page;
use crate::stepping::step_through;

/// Enough to take in what the provider does only now and then, such as ringing a CQ's doorbell. A
/// step takes microseconds, so no more are counted than a loop needs to repeat itself.
const FEWEST_MESSAGES: u64 = 32;
const SFENCE: [u8; 3] = [0x0f, 0xae, 0xf8];
const MFENCE: [u8; 3] = [0x0f, 0xae, 0xf0];

/// For each message or wake-up. No load on the machine changes them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    /// Instructions in each [`Verb`], with those of the libraries that it calls.
    pub by_verb: [f64; 4],
    /// Fences that follow a doorbell store. On a card each waits for a write-combining buffer.
    pub fences: f64,
}

unsafe extern "C" {
    /// The linker's bounds of this program's own code.
    static __executable_start: u8;
    static etext: u8;
}

thread_local! {
    static PAGE: Cell<*mut [u8]> = const { Cell::new(&mut []) };
    static INSTRUCTIONS: Cell<u32> = const { Cell::new(0) };
    static FENCES: Cell<u32> = const { Cell::new(0) };
}

impl Counts {
    pub fn of(context: &Context, shape: Loop) -> Result<Self> {
        let (mut program, page) = (Program::new(context, shape)?, doorbell_page(context));
        PAGE.set(slice_from_raw_parts_mut(page.start as *mut u8, (page.end - page.start) as usize));
        wipe_doorbell_page();
        let rounds = shape.period().max(FEWEST_MESSAGES).div_ceil(shape.messages_in_a_round);
        let mut totals = Self::default();
        program.run(rounds, &mut totals);
        let each = |total| total / shape.units_in(rounds);
        Ok(Self { by_verb: totals.by_verb.map(each), fences: each(totals.fences) })
    }

    pub fn instructions(&self) -> f64 {
        self.by_verb.iter().sum()
    }
}

impl Probe for Counts {
    fn verb(&mut self, verb: Verb, call: impl FnOnce() -> i32) -> i32 {
        let mut result = 0;
        step_through(count, || result = call());
        self.by_verb[verb as usize] += f64::from(INSTRUCTIONS.take());
        self.fences += f64::from(FENCES.take());
        result
    }
}

fn count(next: *const u8) {
    if (&raw const __executable_start..&raw const etext).contains(&next) {
        return;
    }
    INSTRUCTIONS.set(INSTRUCTIONS.get() + 1);
    // SAFETY: code is read no further than it matches, so never past the instruction's end.
    let is = |code: [u8; 3]| (0..3).all(|index| unsafe { *next.add(index) } == code[index]);
    if (is(SFENCE) || is(MFENCE)) && wipe_doorbell_page() {
        FENCES.set(FENCES.get() + 1);
    }
}

/// Tells whether the page was stored to since the last call.
fn wipe_doorbell_page() -> bool {
    // SAFETY: an inert NIC's page is plain memory, and the one thread that uses it is stopped.
    let page = unsafe { &mut *PAGE.get() };
    let was_stored_to = page.chunks(1024).any(|chunk| *chunk != [0; 1024]);
    page.fill(0);
    was_stored_to
}
