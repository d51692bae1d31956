//! The rings of SQs, RQs and SRQs: 16-byte elements that we write and never read.

use qedr_hsi::ELEMENT_BYTES;

use super::pages::Pages;
use crate::os::cpu::{prefetch, unlikely};
use crate::os::error::Result;

pub type Element = [u8; ELEMENT_BYTES];

/// An element's two words. Going through one integer keeps a field that straddles them in registers.
#[inline(always)]
pub fn words(element: Element) -> [u64; 2] {
    let whole = u128::from_le_bytes(element);
    [whole as u64, (whole >> 64) as u64].map(u64::to_le)
}

/// It does not track free space: its owner admits only as many requests as fit at their largest.
pub struct Ring {
    /// Always an element of `pages`.
    next: *mut Element,
    end: usize,
    pages: Pages,
}

// SAFETY: the pointer is into pages that the ring owns, and is followed only through `&mut`.
unsafe impl Send for Ring {}

impl Ring {
    pub fn new(requests: u16, elements_each: usize) -> Result<Self> {
        let pages = Pages::zeroed(usize::from(requests) * elements_each * ELEMENT_BYTES)?;
        let start = pages.start().as_ptr();
        Ok(Self { next: start.cast(), end: start.addr() + pages.bytes(), pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline(always)]
    pub fn writer(&mut self) -> RingWriter<'_> {
        RingWriter { next: self.next, straight: 0, ring: self }
    }

    /// The same, if `elements` fit before the last one. For a constant, no store then needs a test.
    #[inline(always)]
    pub fn straight_writer(&mut self, elements: u8) -> Option<RingWriter<'_>> {
        let (next, straight) = (self.next, usize::from(elements));
        if next.addr() + straight * ELEMENT_BYTES >= self.end {
            unlikely();
            return None;
        }
        Some(RingWriter { next, straight, ring: self })
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(self.next);
    }

    /// Where the next element goes, in bytes.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.next.addr() - self.pages.start().addr().get()
    }

    /// Goes back to an earlier [`offset`](Self::offset).
    pub fn seek(&mut self, offset: usize) {
        let index = offset % self.pages.bytes() / ELEMENT_BYTES;
        self.next = self.pages.start().as_ptr().cast::<Element>().wrapping_add(index);
    }
}

/// The ring's position in a register. The ring gets it back on drop.
pub struct RingWriter<'a> {
    ring: &'a mut Ring,
    next: *mut Element,
    /// This many elements are known to fit before the ring's last.
    straight: usize,
}

impl Drop for RingWriter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.next = self.next;
    }
}

impl RingWriter<'_> {
    /// Stores an element that was built in registers.
    #[inline(always)]
    pub fn push(&mut self, element: Element) {
        let [low, high] = words(element);
        let place = self.step().cast::<u64>();
        // SAFETY: `step` gives an aligned element of the ring. Volatile keeps the compiler from
        // splitting these into a store for each field.
        unsafe {
            place.write_volatile(low);
            place.add(1).write_volatile(high);
        }
    }

    /// Stores `change` of each of `elements`, which is likely to be in a vector register.
    #[inline(always)]
    pub fn extend(&mut self, elements: &[Element], change: impl Fn(Element) -> Element) {
        let is_known_to_fit = elements.len() <= self.straight;
        self.straight = self.straight.saturating_sub(elements.len());
        if !is_known_to_fit && size_of_val(elements) >= self.ring.end - self.next.addr() {
            unlikely();
            for element in elements {
                self.push(change(*element));
            }
            return;
        }
        let (fours, rest) = elements.as_chunks::<4>();
        // SAFETY: all the elements fit before the ring's last one.
        unsafe {
            for four in fours {
                self.push_straight(four, &change);
            }
            if let Some(two) = rest.first_chunk::<2>() {
                self.push_straight(two, &change);
            }
            if let (_, [one]) = rest.as_chunks::<2>() {
                self.push_straight(&[*one], &change);
            }
        }
    }

    /// # Safety
    /// The ring must have more than `elements` before its end.
    #[inline(always)]
    unsafe fn push_straight(&mut self, elements: &[Element], change: &impl Fn(Element) -> Element) {
        for element in elements {
            // SAFETY: `next` is an element of the ring, and the caller left room for the rest.
            unsafe { self.next.write(change(*element)) };
            self.next = self.next.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn step(&mut self) -> *mut Element {
        let element = self.next;
        self.next = element.wrapping_add(1);
        if self.straight > 0 {
            self.straight -= 1;
        } else if self.next.addr() == self.ring.end {
            unlikely();
            self.next = self.ring.pages.start().as_ptr().cast();
        }
        element
    }
}
