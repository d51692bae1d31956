//! Inline data, cut into words without reading past its end.

use qedr_hsi::ELEMENT_BYTES;
use zerocopy::transmute;

use crate::hw::ring::RingWriter;
use crate::hw::shuffle::Shuffle;

/// Writes `data` with each 8-byte word reversed, and zeros to the end of its last element.
#[inline(always)]
pub fn write_to_ring(ring: &mut RingWriter, data: &[u8], shuffle: impl Shuffle) {
    let (elements, rest) = data.as_chunks::<ELEMENT_BYTES>();
    ring.extend(
        elements,
        #[inline(always)]
        |element| shuffle.reverse_words(element),
    );
    if !rest.is_empty() {
        let [low, high] = match rest.first_chunk() {
            Some(word) => [u64::from_le_bytes(*word), partial_word(rest)],
            None => [partial_word(data), 0],
        };
        ring.push(transmute!([low.to_be_bytes(), high.to_be_bytes()]));
    }
}

/// The bytes after the last whole word of `data`, as a little-endian number.
///
/// Overlapping loads take the place of a loop over the bytes.
#[inline(always)]
pub fn partial_word(data: &[u8]) -> u64 {
    let bits = 8 * (data.len() % 8) as u32;
    if let Some(last) = data.last_chunk() {
        // In two steps, as a shift by 64 would be one by 0.
        u64::from_le_bytes(*last) >> 1 >> (63 - bits)
    } else if let (Some(first), Some(last)) = (data.first_chunk(), data.last_chunk()) {
        u64::from(u32::from_le_bytes(*first)) | u64::from(u32::from_le_bytes(*last)) << (bits - 32)
    } else if let (Some(first), Some(last)) = (data.first_chunk(), data.last()) {
        u64::from(u16::from_le_bytes(*first)) | u64::from(*last) << (bits - 8)
    } else {
        data.first().copied().unwrap_or(0).into()
    }
}
