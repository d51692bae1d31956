//! Inline data lies in the ring with the bytes of each 8-byte word reversed (`swap_wqe_data64`, in
//! Linux's `qedr/verbs.c`). One vector instruction does that for a whole element.

use super::work_ring::Element;

/// Whether this CPU can run [`reverse_words`]. Only the very first x86-64 CPUs cannot.
pub fn is_offered() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("ssse3");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn reverse_words(element: Element) -> Element {
    use std::arch::x86_64::__m128i;
    const ORDER: Element = [7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8];
    let [mut bytes, order]: [__m128i; 2] = zerocopy::transmute!([element, ORDER]);
    // Written out, because the intrinsic would need every caller to be compiled for SSSE3.
    // SAFETY: it touches only its two registers, and the provider registers only if `is_offered`.
    unsafe {
        std::arch::asm!(
            "pshufb {}, {}", inout(xmm_reg) bytes, in(xmm_reg) order,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    zerocopy::transmute!(bytes)
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn reverse_words(element: Element) -> Element {
    let [low, high]: [u64; 2] = zerocopy::transmute!(element);
    zerocopy::transmute!([low.swap_bytes(), high.swap_bytes()])
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_word_is_reversed_in_its_place() {
        assert_eq!(&super::reverse_words(*b"abcdefgh\x80\xff234567"), b"hgfedcba765432\xff\x80");
    }
}
