//! Reverses the bytes of each 8-byte word, which is how inline data lies in the ring.

use zerocopy::transmute;

use super::ring::Element;

/// A way to do it. Holding a value proves that this CPU has the instructions.
pub trait Shuffle: Copy {
    fn reverse_words(self, element: Element) -> Element;
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Shuffle for Portable {
    #[inline(always)]
    fn reverse_words(self, element: Element) -> Element {
        let [low, high]: [u64; 2] = transmute!(element);
        transmute!([low.swap_bytes(), high.swap_bytes()])
    }
}

/// SSSE3 on x86-64, NEON on Arm, and elsewhere the same as [`Portable`].
#[derive(Clone, Copy)]
pub struct Vector(());

impl Vector {
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if !is_x86_feature_detected!("ssse3") {
            return None;
        }
        Some(Self(()))
    }

    /// # Safety
    /// The CPU has the instructions. Code that is itself compiled for them needs no `unsafe`.
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))]
    #[inline]
    pub fn enabled() -> Self {
        Self(())
    }
}

impl Shuffle for Vector {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn reverse_words(self, element: Element) -> Element {
        use std::arch::x86_64::_mm_shuffle_epi8;
        const ORDER: Element = [7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8];
        let (bytes, order) = (transmute!(element), transmute!(ORDER));
        // SAFETY: `self` proves SSSE3.
        transmute!(unsafe { _mm_shuffle_epi8(bytes, order) })
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn reverse_words(self, mut element: Element) -> Element {
        use std::arch::aarch64::{vld1q_u8, vrev64q_u8, vst1q_u8};
        // SAFETY: NEON is part of the architecture, and an element is one vector.
        unsafe { vst1q_u8(element.as_mut_ptr(), vrev64q_u8(vld1q_u8(element.as_ptr()))) };
        element
    }

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    #[inline(always)]
    fn reverse_words(self, element: Element) -> Element {
        Portable.reverse_words(element)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_and_portable_reverse_each_word() {
        let element = *b"abcdefgh\x80\xff234567";
        assert_eq!(&Portable.reverse_words(element), b"hgfedcba765432\xff\x80");
        assert_eq!(
            Vector::detect().unwrap().reverse_words(element),
            Portable.reverse_words(element)
        );
    }
}
