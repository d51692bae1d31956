//! InfiniBand transport packets of the RC and XRC services, from the BTH to the padding.

/// Packet sequence numbers, QP numbers and SRQ numbers have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;
pub const MAX_PAYLOAD: usize = 4096;
const XRC_SERVICE: u8 = 0xa0;
const DEFAULT_PKEY: [u8; 2] = [0xff; 2];
/// A full member of a partition also hears its limited members.
const LIMITED_PKEY: [u8; 2] = [0x7f, 0xff];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
}

/// What the last packet of a send or a write tells the receiver besides its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Notice {
    #[default]
    None,
    Immediate,
    Invalidate,
}

/// A packet's kind and its place in its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode {
    pub kind: Kind,
    pub first: bool,
    pub last: bool,
    pub notice: Notice,
}

/// Memory at the responder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

/// The first byte of an acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Syndrome(pub u8);

/// A field is zero if the opcode has no header for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet<'a> {
    pub opcode: Opcode,
    pub xrc: bool,
    pub solicited: bool,
    pub ack_request: bool,
    pub qp_number: u32,
    pub psn: u32,
    pub srq_number: u32,
    pub target: Target,
    /// The value to swap in or add; in an atomic's acknowledgement, the value that was there.
    pub operand: u64,
    pub compare: u64,
    pub syndrome: Syndrome,
    /// Messages that the responder has finished.
    pub msn: u32,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
    pub payload: &'a [u8],
}

const fn opcode(kind: Kind, first: bool, last: bool, notice: Notice) -> Opcode {
    Opcode { kind, first, last, notice }
}

const OPCODES: [(u8, Opcode); 23] = [
    (0x00, opcode(Kind::Send, true, false, Notice::None)),
    (0x01, opcode(Kind::Send, false, false, Notice::None)),
    (0x02, opcode(Kind::Send, false, true, Notice::None)),
    (0x03, opcode(Kind::Send, false, true, Notice::Immediate)),
    (0x04, opcode(Kind::Send, true, true, Notice::None)),
    (0x05, opcode(Kind::Send, true, true, Notice::Immediate)),
    (0x06, opcode(Kind::Write, true, false, Notice::None)),
    (0x07, opcode(Kind::Write, false, false, Notice::None)),
    (0x08, opcode(Kind::Write, false, true, Notice::None)),
    (0x09, opcode(Kind::Write, false, true, Notice::Immediate)),
    (0x0a, opcode(Kind::Write, true, true, Notice::None)),
    (0x0b, opcode(Kind::Write, true, true, Notice::Immediate)),
    (0x0c, Opcode::only(Kind::Read)),
    (0x0d, opcode(Kind::ReadResponse, true, false, Notice::None)),
    (0x0e, opcode(Kind::ReadResponse, false, false, Notice::None)),
    (0x0f, opcode(Kind::ReadResponse, false, true, Notice::None)),
    (0x10, Opcode::only(Kind::ReadResponse)),
    (0x11, Opcode::only(Kind::Acknowledge)),
    (0x12, Opcode::only(Kind::AtomicAcknowledge)),
    (0x13, Opcode::only(Kind::CompareSwap)),
    (0x14, Opcode::only(Kind::FetchAdd)),
    (0x16, opcode(Kind::Send, false, true, Notice::Invalidate)),
    (0x17, opcode(Kind::Send, true, true, Notice::Invalidate)),
];

impl Kind {
    pub fn is_request(self) -> bool {
        self.carries_data() || self.fetches()
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether this is a request whose data goes to the responder.
    pub fn carries_data(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }

    /// Whether this is a request whose data comes from the responder.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

impl Opcode {
    /// The opcode of a message that is one packet.
    pub const fn only(kind: Kind) -> Self {
        opcode(kind, true, true, Notice::None)
    }

    /// Decodes an opcode of the RC service.
    pub fn from_code(code: u8) -> Option<Self> {
        OPCODES.iter().find(|(known, _)| *known == code).map(|(_, opcode)| *opcode)
    }

    fn code(self) -> u8 {
        let entry = OPCODES.iter().find(|(_, known)| *known == self);
        entry.expect("the transport makes no such packet").0
    }

    fn has_reth(self) -> bool {
        self.kind == Kind::Read || self.kind == Kind::Write && self.first
    }

    fn has_aeth(self) -> bool {
        !self.kind.is_request() && (self.first || self.last)
    }
}

impl Syndrome {
    /// An ACK that gives no credit count.
    pub const ACK: Self = Self(0x1f);
    pub const OUT_OF_SEQUENCE: Self = Self(0x60);
    pub const INVALID_REQUEST: Self = Self(0x61);
    pub const ACCESS_ERROR: Self = Self(0x62);
    pub const OPERATIONAL_ERROR: Self = Self(0x63);

    pub fn not_ready(timer: u8) -> Self {
        Self(0x20 | timer & 0x1f)
    }

    pub fn is_ack(self) -> bool {
        self.0 >> 5 == 0
    }

    /// The timer code, if this says that the receiver was not ready.
    pub fn rnr_timer(self) -> Option<u8> {
        (self.0 >> 5 == 1).then_some(self.0 & 0x1f)
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}

impl<'a> Packet<'a> {
    /// Gives `None` for what a NIC would drop without a word.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let [code, flags, pkey @ ..] = take::<4>(&mut bytes)?;
        let (qp_word, psn_word) = (take_u32(&mut bytes)?, take_u32(&mut bytes)?);
        let is_member = [DEFAULT_PKEY, LIMITED_PKEY].contains(&pkey);
        if flags & 0x0f != 0 || !is_member || !bytes.len().is_multiple_of(4) {
            return None;
        }
        let xrc = code & 0xe0 == XRC_SERVICE;
        let opcode = Opcode::from_code(if xrc { code ^ XRC_SERVICE } else { code })?;
        let unpadded = bytes.len().checked_sub(usize::from(flags >> 4 & 3))?;
        Some(Self {
            solicited: flags & 0x80 != 0,
            ack_request: psn_word >> 31 != 0,
            qp_number: qp_word & MASK_24,
            psn: psn_word & MASK_24,
            ..Self::parse_body(opcode, xrc, &bytes[..unpadded])?
        })
    }

    /// Parses what lies between the BTH and the padding, which is also the body of an EDPM burst.
    pub fn parse_body(opcode: Opcode, xrc: bool, mut bytes: &'a [u8]) -> Option<Self> {
        let (bytes, kind) = (&mut bytes, opcode.kind);
        let mut packet = Self { opcode, xrc, ..Self::default() };
        if xrc && kind.is_request() {
            packet.srq_number = take_u32(bytes)? & MASK_24;
        }
        if opcode.has_reth() || kind.is_atomic() {
            (packet.target.address, packet.target.key) = (take_u64(bytes)?, take_u32(bytes)?);
        }
        if opcode.has_reth() {
            packet.target.length = take_u32(bytes)?;
        }
        if kind.is_atomic() {
            (packet.operand, packet.compare) = (take_u64(bytes)?, take_u64(bytes)?);
        }
        if opcode.has_aeth() {
            let word = take_u32(bytes)?;
            (packet.syndrome, packet.msn) = (Syndrome((word >> 24) as u8), word & MASK_24);
        }
        if kind == Kind::AtomicAcknowledge {
            packet.operand = take_u64(bytes)?;
        }
        if opcode.notice != Notice::None {
            packet.immediate = take_u32(bytes)?;
        }
        let room = if kind.carries_data() || kind == Kind::ReadResponse { MAX_PAYLOAD } else { 0 };
        (bytes.len() <= room).then_some(Self { payload: bytes, ..packet })
    }

    /// Appends the packet to `out`.
    pub fn emit(&self, out: &mut Vec<u8>) {
        let (opcode, kind) = (self.opcode, self.opcode.kind);
        let padding = self.payload.len().wrapping_neg() % 4;
        out.push(opcode.code() | if self.xrc { XRC_SERVICE } else { 0 });
        out.push(u8::from(self.solicited) << 7 | (padding as u8) << 4);
        out.extend(DEFAULT_PKEY);
        out.extend((self.qp_number & MASK_24).to_be_bytes());
        out.extend((u32::from(self.ack_request) << 31 | self.psn & MASK_24).to_be_bytes());
        if self.xrc && kind.is_request() {
            out.extend((self.srq_number & MASK_24).to_be_bytes());
        }
        if opcode.has_reth() || kind.is_atomic() {
            out.extend(self.target.address.to_be_bytes());
            out.extend(self.target.key.to_be_bytes());
        }
        if opcode.has_reth() {
            out.extend(self.target.length.to_be_bytes());
        }
        if kind.is_atomic() {
            out.extend(self.operand.to_be_bytes());
            out.extend(self.compare.to_be_bytes());
        }
        if opcode.has_aeth() {
            out.extend((u32::from(self.syndrome.0) << 24 | self.msn & MASK_24).to_be_bytes());
        }
        if kind == Kind::AtomicAcknowledge {
            out.extend(self.operand.to_be_bytes());
        }
        if opcode.notice != Notice::None {
            out.extend(self.immediate.to_be_bytes());
        }
        out.extend_from_slice(self.payload);
        out.extend_from_slice(&[0; 3][..padding]);
    }
}
