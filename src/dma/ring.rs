//! The rings of SQs, RQs and SRQs: 16-byte elements that we write and never read.

use qedr_hsi::ELEMENT_BYTES;

use super::Pages;
use crate::error::Result;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::Relaxed;

pub type Element = [u8; ELEMENT_BYTES];

/// It does not track free space: its owner admits only as many requests as fit at their largest.
pub struct Ring {
    /// Always an element of `pages`.
    next: AtomicPtr<Element>,
    end: usize,
    pages: Pages,
}

impl Ring {
    pub fn new(requests: u16, elements_each: usize) -> Result<Self> {
        let pages = Pages::zeroed(usize::from(requests) * elements_each * ELEMENT_BYTES)?;
        let start = pages.start().as_ptr();
        Ok(Self { next: AtomicPtr::new(start.cast()), end: start.addr() + pages.bytes(), pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline(always)]
    pub fn writer(&self) -> RingWriter<'_> {
        RingWriter { ring: self, next: self.next.load(Relaxed) }
    }

    pub fn rewind(&self) {
        self.next.store(self.pages.start().as_ptr().cast(), Relaxed);
    }
}

/// Writes past the ring's position, which moves only on [`commit`](Self::commit).
pub struct RingWriter<'a> {
    ring: &'a Ring,
    next: *mut Element,
}

impl RingWriter<'_> {
    /// Stores an element that was built in registers.
    #[inline(always)]
    pub fn push(&mut self, element: Element) {
        let [low, high]: [u64; 2] = zerocopy::transmute!(element);
        let words = self.step().cast::<u64>();
        // SAFETY: `step` gives an aligned element of the ring. Volatile keeps the compiler from
        // splitting these into a store for each field.
        unsafe {
            words.write_volatile(low);
            words.add(1).write_volatile(high);
        }
    }

    /// Stores an element of data, which is likely to be in a vector register.
    #[inline(always)]
    pub fn push_data(&mut self, element: Element) {
        // SAFETY: `step` gives an element of the ring.
        unsafe { self.step().write(element) };
    }

    #[inline(always)]
    fn step(&mut self) -> *mut Element {
        let element = self.next;
        self.next = element.wrapping_add(1);
        if self.next.addr() == self.ring.end {
            crate::queue::unlikely();
            self.next = self.ring.pages.start().as_ptr().cast();
        }
        element
    }

    #[inline(always)]
    pub fn commit(&self) {
        self.ring.next.store(self.next, Relaxed);
    }
}
