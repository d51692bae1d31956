//! The NIC's formats, by byte offset. Decoding accounts for every byte: the unused must be zero.

use arbitrary::Arbitrary;

use crate::request::{Buffer, Opcode};

pub const ELEMENT: usize = 16;

/// Reads fields in order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes(&mut self, count: usize) -> &[u8] {
        self.0.split_off(..count).expect("more bytes")
    }

    fn be(&mut self, count: usize) -> u64 {
        self.bytes(count).iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
    }

    fn le(&mut self, count: usize) -> u64 {
        self.bytes(count).iter().rfold(0, |value, byte| value << 8 | u64::from(*byte))
    }

    fn end(self) {
        assert!(self.0.iter().all(|byte| *byte == 0), "stray bytes: {:x?}", self.0);
    }
}

pub fn reverse_words(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(8).flat_map(|word| word.iter().rev()).copied().collect()
}

/// An SQ or RQ doorbell.
pub fn doorbell(icid: u16, count: u16) -> Vec<u8> {
    [icid.to_le_bytes(), count.to_le_bytes()].concat()
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SendWqe {
    pub opcode: Opcode,
    pub signalled: bool,
    pub fence: bool,
    pub solicited: bool,
    pub imm_or_rkey: u32,
    pub length: u32,
    pub remote_srq: u32,
    pub previous_size: u8,
    pub remote_address: u64,
    pub remote_key: u32,
    pub compare: u64,
    pub swap_or_add: u64,
    pub sges: Vec<Buffer>,
    pub data: Vec<u8>,
}

impl SendWqe {
    /// Bytes in the WQE that starts with this element.
    pub fn size(first: &[u8]) -> usize {
        usize::from(first[14]) * ELEMENT
    }

    pub fn is_signalled(first: &[u8]) -> bool {
        first[13] & 1 != 0
    }

    pub fn decode(bytes: &[u8]) -> Self {
        use Opcode::*;
        const TYPES: [Opcode; 8] =
            [Send, SendWithImm, SendWithInv, Write, WriteWithImm, Read, CompareSwap, FetchAdd];
        let mut fields = Fields(bytes);
        let [imm_or_rkey, length, remote_srq] = [(); 3].map(|()| fields.le(4) as u32);
        let [kind, flags, _size, previous_size] = [(); 4].map(|()| fields.le(1) as u8);
        assert_eq!(flags & !0b1_1011, 0);
        let mut wqe = Self {
            opcode: TYPES[usize::from(kind)],
            signalled: flags & 1 != 0,
            fence: flags & 2 != 0,
            solicited: flags & 8 != 0,
            imm_or_rkey,
            length,
            remote_srq,
            previous_size,
            remote_address: fields.le(8),
            remote_key: fields.le(4) as u32,
            ..Self::default()
        };
        assert_eq!(fields.le(4), 0);
        if wqe.opcode.is_atomic() {
            (wqe.compare, wqe.swap_or_add) = (fields.le(8), fields.le(8));
        }
        if flags & 16 != 0 {
            assert!(length > 0 && fields.0.len() == (length as usize).next_multiple_of(ELEMENT));
            wqe.data = reverse_words(fields.0);
            Fields(&wqe.data.split_off(length as usize)).end();
            return wqe;
        }
        while !fields.0.is_empty() {
            let (length, address, key) = (fields.le(4) as u32, fields.le(8), fields.le(4) as u32);
            wqe.sges.push(Buffer { address, length, key });
        }
        wqe
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Burst {
    /// The ring image of a WQE.
    Legacy(Vec<u8>),
    /// The fields of a WQE that a packet has.
    Enhanced { packet: SendWqe, ack: bool },
}

impl Burst {
    /// Also gives the doorbell that the burst stands for.
    pub fn decode(window: &[u8]) -> (Vec<u8>, Self) {
        let mut fields = Fields(window);
        let (doorbell, params) = (fields.bytes(4).to_vec(), fields.le(4) as usize);
        let body = fields.bytes(8 * ((params & 63) - 1)).to_vec();
        fields.end();
        if params >> 6 == 0 {
            return (doorbell, Self::Legacy(reverse_words(&body)));
        }
        assert_eq!(params & 0x8800_00c0, 0x40);
        let length = params >> 16 & 0x7ff;
        assert_eq!(body.len(), length.next_multiple_of(8));
        Fields(&body[length..]).end();
        let opcode = match params >> 8 & 0xff {
            0x04 => Opcode::Send,
            0x05 => Opcode::SendWithImm,
            0x0a => Opcode::Write,
            0x0b => Opcode::WriteWithImm,
            0x17 => Opcode::SendWithInv,
            other => panic!("transport opcode {other:#x}"),
        };
        let [ack, solicited, signalled] = [28, 29, 30].map(|bit| params >> bit & 1 != 0);
        let mut packet = SendWqe { opcode, solicited, signalled, ..SendWqe::default() };
        let mut fields = Fields(&body[..length]);
        let stated = opcode.is_write().then(|| {
            (packet.remote_address, packet.remote_key) = (fields.be(8), fields.be(4) as u32);
            fields.be(4) as u32
        });
        if !matches!(opcode, Opcode::Send | Opcode::Write) {
            packet.imm_or_rkey = fields.be(4) as u32;
        }
        packet.data = fields.0.to_vec();
        packet.length = stated.unwrap_or(packet.data.len() as u32);
        (doorbell, Self::Enhanced { packet, ack })
    }
}

/// The buffers of an RQ WQE.
pub fn decode_receive(bytes: &[u8]) -> Vec<Buffer> {
    let element = |(index, element)| {
        let mut fields = Fields(element);
        let (address, length, flags) = (fields.le(8), fields.le(4) as u32, fields.le(4) as u32);
        assert_eq!(flags as usize >> 26, if index == 0 { bytes.len() / ELEMENT } else { 0 });
        Buffer { address, length, key: flags & 0x3ff_ffff }
    };
    bytes.chunks(ELEMENT).enumerate().map(element).collect()
}

/// The `wr_id` and the buffers of an SRQ WQE.
pub fn decode_shared_receive(bytes: &[u8]) -> (u64, Vec<Buffer>) {
    let mut fields = Fields(bytes);
    let (id, count) = (fields.le(8), fields.le(8));
    let sge =
        |_| Buffer { address: fields.le(8), length: fields.le(4) as u32, key: fields.le(4) as u32 };
    (id, (0..count).map(sge).collect())
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqeType {
    Requester,
    Rq,
    Srq,
    Xrc,
}

#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Cqe(pub [u8; 32]);

impl Cqe {
    pub const SEND_FLUSH: u8 = 11;
    pub const RECEIVE_FLUSH: u8 = 7;
    pub const INVALIDATES: u8 = 8;
    pub const IMMEDIATE: u8 = 16;
    pub const WRITE: u8 = 32;

    /// Changes what the CQE is about, and leaves its other bits.
    #[must_use]
    pub fn aimed(mut self, kind: CqeType, handle: u64, count: u16) -> Self {
        self.0[30] = self.0[30] & !6 | (kind as u8) << 1;
        self.0[8..16].copy_from_slice(&handle.to_le_bytes());
        let offset = self.count_offset();
        self.0[offset..offset + 2].copy_from_slice(&count.to_le_bytes());
        self
    }

    #[must_use]
    pub fn with_status(mut self, status: u8) -> Self {
        self.0[31] = status;
        self
    }

    #[must_use]
    pub fn with_srq_wr_id(mut self, id: u64) -> Self {
        self.0[..8].copy_from_slice(&id.to_le_bytes());
        self
    }

    pub fn kind(&self) -> CqeType {
        [CqeType::Requester, CqeType::Rq, CqeType::Srq, CqeType::Xrc]
            [usize::from(self.0[30] >> 1 & 3)]
    }

    fn count_offset(&self) -> usize {
        if self.kind() == CqeType::Requester { 0 } else { 28 }
    }

    /// The queue's consumer count, or an XRC SRQ's id.
    pub fn count(&self) -> u16 {
        Fields(&self.0[self.count_offset()..]).le(2) as u16
    }

    pub fn srq_wr_id(&self) -> u64 {
        Fields(&self.0).le(8)
    }

    pub fn handle(&self) -> u64 {
        Fields(&self.0[8..]).le(8)
    }

    pub fn imm_or_rkey(&self) -> u32 {
        Fields(&self.0[16..]).le(4) as u32
    }

    pub fn length(&self) -> u32 {
        Fields(&self.0[20..]).le(4) as u32
    }

    pub fn has(&self, flag: u8) -> bool {
        self.0[30] & flag != 0
    }

    pub fn status(&self) -> u8 {
        self.0[31]
    }
}
