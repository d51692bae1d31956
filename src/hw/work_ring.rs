//! The ring of a work queue: an SQ, an RQ or an SRQ.
//!
//! It is an array of 16-byte elements that we write and the NIC reads. A request is a run of
//! elements, called a WQE, which may wrap round the end. We never read the ring back.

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
#[repr(C)]
pub struct WorkRing {
    /// Always an element of `pages`.
    next: *mut Element,
    end: usize,
    pages: Pages,
}

// SAFETY: the pointer is into pages that the ring owns, and is followed only through `&mut`.
unsafe impl Send for WorkRing {}

impl WorkRing {
    pub fn new(requests: u16, elements_each: usize) -> Result<Self> {
        let pages = Pages::zeroed(usize::from(requests) * elements_each * ELEMENT_BYTES)?;
        let start = pages.start().as_ptr();
        Ok(Self { next: start.cast(), end: start.addr() + pages.bytes(), pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// Has `write` add the elements of one WQE.
    #[inline(always)]
    pub fn append(&mut self, write: impl FnOnce(&mut Appender)) {
        let mut appender = Appender { ring: self, next: self.next, end: self.end };
        write(&mut appender);
        self.next = appender.next;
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
        let index = offset.checked_rem(self.pages.bytes()).unwrap_or(0) / ELEMENT_BYTES;
        self.next = self.pages.start().as_ptr().cast::<Element>().wrapping_add(index);
    }
}

/// The end of a ring, in registers while a WQE is written.
pub struct Appender<'a> {
    ring: &'a WorkRing,
    next: *mut Element,
    end: usize,
}

impl Appender<'_> {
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
        if size_of_val(elements) >= self.end - self.next.addr() {
            unlikely();
            return elements.iter().for_each(|element| self.push(change(*element)));
        }
        for element in elements {
            // SAFETY: `next` is an element of the ring, and all of these fit before its last one.
            unsafe { self.next.write(change(*element)) };
            self.next = self.next.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn step(&mut self) -> *mut Element {
        let element = self.next;
        self.next = element.wrapping_add(1);
        if self.next.addr() == self.end {
            unlikely();
            self.next = self.ring.pages.start().as_ptr().cast();
        }
        element
    }
}
