//! Arbitrary stores and WQEs, against the emulator's doorbell page and the NIC behind it.
#![no_main]

#[allow(dead_code)]
#[path = "../../emu/nic/tests/violations/testbed.rs"]
mod testbed;

use arbitrary::Arbitrary;
use qedr_emu_api::config::Device;
use qedr_nic::doorbell::*;
use testbed::{Kind, SQ, Testbed};
use zerocopy::IntoBytes;

#[derive(Arbitrary, Debug)]
enum Event {
    Store {
        offset: u16,
        width: u8,
        bytes: [u8; 16],
    },
    Register {
        which: u8,
        bytes: [u8; 8],
    },
    /// Neighbouring words of a window.
    Words {
        window: bool,
        first: u8,
        words: Vec<[u8; 8]>,
    },
    /// An element of the SQ, or past its end of the RQ.
    Element {
        index: u16,
        bytes: [u8; 16],
    },
    Wait(u8),
}

/// The page, and a model of it: each window's latest header and the words that followed in order.
struct Checked {
    page: Page,
    windows: [Vec<u8>; 2],
    bed: Testbed,
}

impl Checked {
    fn store(&mut self, offset: u32, bytes: &[u8]) {
        self.bed.store(offset, bytes);
        let (window, start) = (offset as usize / 1024, offset as usize % 1024);
        let is_words = start < 320 && (start | bytes.len()).is_multiple_of(8);
        if let Some(model) = self.windows.get_mut(window).filter(|_| is_words) {
            if start == 0 || start != model.len() {
                model.clear();
            }
            if start == model.len() {
                model.extend(bytes);
            }
        }
        for signal in self.page.store(offset, bytes) {
            match signal {
                Signal::Sq(word) => assert_eq!((offset, word.as_bytes()), (SQ_OFFSET, bytes)),
                Signal::Cq(word) => assert_eq!((offset, word.as_bytes()), (CQ_OFFSET, bytes)),
                Signal::Rq(word) | Signal::Rq2(word) => assert_eq!(word.as_bytes(), bytes),
                Signal::Burst(burst) => {
                    let whole = [burst.header.as_bytes(), &burst.body].concat();
                    assert_eq!(whole.len(), 8 * burst.header.params.size() as usize);
                    assert_eq!(usize::from(burst.window), window);
                    assert!(self.windows[window].starts_with(&whole));
                }
                Signal::Aborted(_) | Signal::Violation(_) => {}
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Event>)| {
    let (iwarp, events) = input;
    let bed = Testbed::new(Kind::Rc, &Device { iwarp, ..Device::default() });
    let mut checked = Checked { page: Page::new(iwarp, 2), windows: Default::default(), bed };
    for event in events {
        match event {
            Event::Store { offset, width, bytes } => {
                checked.store(u32::from(offset % 4096), &bytes[..1 << (width % 5)])
            }
            Event::Register { which, bytes } => {
                let all =
                    [(SQ_OFFSET, 4), (rq_offset(iwarp), 4), (IWARP_RQ2_OFFSET, 4), (CQ_OFFSET, 8)];
                let (offset, width) = all[usize::from(which % 4)];
                checked.store(offset, &bytes[..width]);
            }
            Event::Words { window, first, words } => {
                for (index, word) in (u32::from(first % 64)..128).zip(words) {
                    checked.store(1024 * u32::from(window) + 8 * index, &word);
                }
            }
            Event::Element { index, bytes } => {
                checked.bed.put(SQ + 16 * u64::from(index % 512), &bytes)
            }
            Event::Wait(milliseconds) => checked.bed.wait(milliseconds.into()),
        }
    }
});
