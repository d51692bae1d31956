//! Work requests as plain values, valid or not.

use arbitrary::{Arbitrary, Result, Unstructured};

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opcode {
    #[default]
    Send,
    SendWithImm,
    SendWithInv,
    Write,
    WriteWithImm,
    Read,
    CompareSwap,
    FetchAdd,
    /// Added to the first number that no opcode of ours has.
    Unknown(u8),
}

impl Opcode {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImm | Self::SendWithInv)
    }

    pub fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteWithImm)
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendWithImm | Self::WriteWithImm)
    }
}

/// An SGE. As inline data, its address seeds its bytes.
#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    #[arbitrary(with = length)]
    pub length: u32,
    pub key: u32,
}

impl Buffer {
    /// The provider must refuse a longer buffer without reading it.
    const LONGEST_BACKED: u32 = 300;

    pub fn bytes(&self) -> Box<[u8]> {
        let length = if self.length > Self::LONGEST_BACKED { 1 } else { self.length };
        let byte = |at: u32| self.address.rotate_right(5 * at) as u8 ^ (at + 1) as u8;
        (0..length).map(byte).collect()
    }
}

/// Mostly short, and often next to a limit.
fn length(input: &mut Unstructured) -> Result<u32> {
    match input.int_in_range(0..=15)? {
        0..=7 => input.int_in_range(0..=40),
        8..=12 => input.int_in_range(0..=260),
        13 => input.int_in_range(8190..=8194),
        14 => input.int_in_range(0x7fff_fffe..=0x8000_0004),
        _ => input.arbitrary(),
    }
}

/// Mostly one, as in real programs, and at most one too many.
fn buffers(input: &mut Unstructured) -> Result<Vec<Buffer>> {
    let count = *input.choose(&[1, 1, 1, 1, 1, 1, 0, 2, 3, 4, 5])?;
    (0..count).map(|_| input.arbitrary()).collect()
}

#[derive(Arbitrary, Clone, Debug, Default)]
pub struct Send {
    pub opcode: Opcode,
    pub signalled: bool,
    pub inline: bool,
    pub solicited: bool,
    pub fence: bool,
    #[arbitrary(with = buffers)]
    pub buffers: Vec<Buffer>,
    pub id: u64,
    pub remote_address: u64,
    pub remote_key: u32,
    /// The immediate in host order, or the key to invalidate.
    pub imm_or_rkey: u32,
    pub compare_or_add: u64,
    pub swap: u64,
    pub remote_srq: u32,
}

impl Send {
    pub fn is_inline(&self) -> bool {
        self.inline && (self.opcode.is_send() || self.opcode.is_write())
    }

    pub fn length(&self) -> u64 {
        self.buffers.iter().map(|buffer| u64::from(buffer.length)).sum()
    }
}

#[derive(Arbitrary, Clone, Debug, Default)]
pub struct Receive {
    #[arbitrary(with = buffers)]
    pub buffers: Vec<Buffer>,
    pub id: u64,
}

/// Usually one request, or else up to 12.
pub fn list<'a, T: Arbitrary<'a>>(input: &mut Unstructured<'a>) -> Result<Vec<T>> {
    let count = *input.choose(&[1, 1, 1, 1, 0, 2, 2, 3, 5, 12])?;
    (0..count).map(|_| input.arbitrary()).collect()
}
