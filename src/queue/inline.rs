//! Inline data: a small message that is copied into its request, so that the NIC need not fetch it.
//!
//! The ring and the bursts both take it in 8-byte words. This cuts it into words without reading
//! past its end, where the program may have no memory.

use qedr_hsi::{ELEMENT_BYTES, MAX_INLINE_IWARP};
use zerocopy::transmute;

use crate::hw::reverse::reverse_words;
use crate::hw::work_ring::Appender;

pub const WORD_BYTES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct InlineData<'a> {
    bytes: usize,
    /// Whole words.
    body: &'a [[u8; WORD_BYTES]],
    /// The word after them, which may be partial. It is a little-endian number, with zeros after the data.
    last_word: Option<u64>,
    /// The number of words, if that is a constant.
    known_words: Option<usize>,
}

impl<'a> InlineData<'a> {
    #[inline(always)]
    pub fn new(data: &'a [u8]) -> Self {
        let (body, rest) = data.as_chunks();
        let last_word = (!rest.is_empty()).then(|| last_word(data));
        Self { bytes: data.len(), body, last_word, known_words: None }
    }

    /// `None` unless it has exactly that many words. As a constant, that unrolls every loop over them.
    #[inline(always)]
    pub fn of_words(data: &'a [u8], words: usize) -> Option<Self> {
        let (body, last) = data.split_at_checked((words - 1) * WORD_BYTES)?;
        (1..=WORD_BYTES).contains(&last.len()).then(|| Self {
            bytes: data.len(),
            body: body.as_chunks().0,
            last_word: Some(last_word(data)),
            known_words: Some(words),
        })
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        self.known_words.unwrap_or(self.bytes().div_ceil(WORD_BYTES))
    }

    #[inline(always)]
    pub fn elements(self) -> usize {
        self.known_words.map_or(self.bytes().div_ceil(ELEMENT_BYTES), |words| words.div_ceil(2))
    }

    /// Every transport takes [`MAX_INLINE_IWARP`] bytes, so a constant size needs no test.
    #[inline(always)]
    pub fn is_over(self, limit: u16) -> bool {
        self.known_words.is_none_or(|words| words * WORD_BYTES > MAX_INLINE_IWARP)
            && self.bytes() > limit.into()
    }

    #[inline(always)]
    pub fn body(self) -> &'a [[u8; WORD_BYTES]] {
        self.body
    }

    #[inline(always)]
    pub fn last_word(self) -> Option<u64> {
        self.last_word
    }

    /// Writes each word reversed, and zeros to the end of the last element.
    #[inline(always)]
    pub fn write_to(self, ring: &mut Appender) {
        let (elements, odd) = self.body.as_flattened().as_chunks();
        ring.extend(elements, reverse_words);
        if self.known_words.is_none() && self.bytes().is_multiple_of(ELEMENT_BYTES) {
            return;
        }
        let [low, high] = match (odd.first_chunk(), self.last_word()) {
            (None, last) => [last.unwrap_or(0), 0],
            (Some(word), last) => [u64::from_le_bytes(*word), last.unwrap_or(0)],
        };
        ring.push(transmute!([low.to_be_bytes(), high.to_be_bytes()]));
    }
}

/// The last word of `data`. Overlapping loads take the place of a loop over its bytes.
#[inline(always)]
fn last_word(data: &[u8]) -> u64 {
    let bits = 8 * data.len() as u32;
    if let Some(last) = data.last_chunk() {
        u64::from_le_bytes(*last).wrapping_shr(bits.wrapping_neg())
    } else if let (Some(first), Some(last)) = (data.first_chunk(), data.last_chunk()) {
        let [first, last] = [first, last].map(|half| u64::from(u32::from_le_bytes(*half)));
        first | last << (bits - 32)
    } else if let (Some(first), Some(last)) = (data.first_chunk(), data.last()) {
        u64::from(u16::from_le_bytes(*first)) | u64::from(*last) << (bits - 8)
    } else {
        data.first().map_or(0, |only| u64::from(*only))
    }
}
