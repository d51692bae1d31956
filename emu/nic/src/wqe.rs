//! Decodes the WQEs of the three kinds of ring.

use qedr_emu_api::{RecordKind, Violation};
use qedr_hsi::{
    ELEMENT_BYTES, MAX_MESSAGE_BYTES, MAX_SGES, MAX_SQ_WQE_ELEMENTS,
    RdmaCqeRequesterStatusEnum as Status, RdmaRqSge, RdmaSqAtomicWqe3rd, RdmaSqCommonWqe,
    RdmaSqRdmaWqe2nd, RdmaSqReqType, RdmaSqSge, RdmaSrqSge, RdmaSrqWqeHeader,
};

use crate::packet::{Kind, Notice, Target};
use crate::queue::{Element, Wqe, view};
use crate::region::total_length;

pub const ATOMIC_BYTES: u32 = 8;

/// A send WQE. Fields that its kind does not use are zero, whatever the ring held.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub kind: Kind,
    pub notice: Notice,
    pub immediate: u32,
    /// Its length is the message's, also for a send.
    pub target: Target,
    pub srq_number: u32,
    pub operand: u64,
    pub compare: u64,
    pub signalled: bool,
    pub solicited: bool,
    pub waits_for_fetches: bool,
    pub waits_for_all: bool,
    /// Set by an EDPM burst that asks for no acknowledgement.
    pub asks_no_ack: bool,
    /// The data, unless there are `buffers`.
    pub inline: Vec<u8>,
    pub buffers: Vec<Target>,
    /// How it ends once all requests before it have.
    pub error: Option<Status>,
}

/// A WQE of an RQ or an SRQ.
#[derive(Clone, Debug, Default)]
pub struct Receive {
    /// Only an SRQ has it.
    pub wr_id: u64,
    pub buffers: Vec<Target>,
    pub unreadable: bool,
}

pub struct RqWqe(pub Receive);
pub struct SrqWqe(pub Receive);

/// Undoes or applies the reversal that inline data and LDPM bodies have.
pub fn reverse_words(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(8).flat_map(|word| word.iter().rev()).copied().collect()
}

fn operation(code: RdmaSqReqType) -> Option<(Kind, Notice)> {
    Some(match code {
        RdmaSqReqType::SEND => (Kind::Send, Notice::None),
        RdmaSqReqType::SEND_WITH_IMM => (Kind::Send, Notice::Immediate),
        RdmaSqReqType::SEND_WITH_INVALIDATE => (Kind::Send, Notice::Invalidate),
        RdmaSqReqType::RDMA_WR => (Kind::Write, Notice::None),
        RdmaSqReqType::RDMA_WR_WITH_IMM => (Kind::Write, Notice::Immediate),
        RdmaSqReqType::RDMA_RD => (Kind::Read, Notice::None),
        RdmaSqReqType::ATOMIC_CMP_AND_SWAP => (Kind::CompareSwap, Notice::None),
        RdmaSqReqType::ATOMIC_ADD => (Kind::FetchAdd, Notice::None),
        _ => return None,
    })
}

fn send_buffer(element: &Element) -> Target {
    let sge: RdmaSqSge = view(element);
    Target { address: sge.addr.get(), key: sge.l_key.get(), length: sge.length.get() }
}

impl Wqe for Request {
    const KIND: RecordKind = RecordKind::SqWqe;
    const MALFORMED: Violation = Violation::MalformedSendWqe;

    fn elements(first: &Element) -> Option<usize> {
        let size = view::<RdmaSqCommonWqe>(first).wqe_size.into();
        (2..=MAX_SQ_WQE_ELEMENTS).contains(&size).then_some(size)
    }

    fn previous_elements(first: &Element) -> Option<usize> {
        Some(view::<RdmaSqCommonWqe>(first).prev_wqe_size.into())
    }

    fn decode(image: &[Element]) -> Option<Self> {
        const KNOWN_FLAGS: u8 = 0x1f;
        let [first, second, rest @ ..] = image else { return None };
        let (head, remote): (RdmaSqCommonWqe, RdmaSqRdmaWqe2nd) = (view(first), view(second));
        let (kind, notice) = operation(head.req_type)?;
        let (flags, length) = (head.flags, head.length.get());
        if flags.bits() > KNOWN_FLAGS || flags.inline_flg() && !kind.carries_data() {
            return None;
        }
        let mut request = Self {
            kind,
            notice,
            immediate: if notice == Notice::None { 0 } else { head.inv_key_or_imm_data.get() },
            target: Target { length, ..Target::default() },
            srq_number: head.xrc_srq.get(),
            signalled: flags.comp_flg(),
            solicited: flags.se_flg(),
            waits_for_fetches: flags.rd_fence_flg(),
            waits_for_all: flags.inv_fence_flg(),
            ..Self::default()
        };
        if kind != Kind::Send {
            (request.target.address, request.target.key) =
                (remote.remote_va.get(), remote.r_key.get());
        }
        if flags.inline_flg() {
            (rest.len() == (length as usize).div_ceil(ELEMENT_BYTES)).then_some(())?;
            request.inline = reverse_words(rest.as_flattened());
            request.inline.truncate(length as usize);
        } else if kind.is_atomic() {
            request.decode_atomic(rest)?;
        } else {
            request.decode_buffers(rest)?;
        }
        Some(request)
    }

    fn unreadable() -> Self {
        Self { error: Some(Status::LOCAL_QP_OPERATION_ERR), ..Self::default() }
    }
}

impl Request {
    /// The length field plays no part: the stock provider never writes it.
    fn decode_atomic(&mut self, elements: &[Element]) -> Option<()> {
        let [operands, sge] = elements else { return None };
        let (operands, buffer): (RdmaSqAtomicWqe3rd, _) = (view(operands), send_buffer(sge));
        self.operand = operands.swap_data.get();
        self.compare = if self.kind == Kind::CompareSwap { operands.cmp_data.get() } else { 0 };
        self.target.length = ATOMIC_BYTES;
        self.buffers = vec![buffer];
        self.error = (buffer.length < ATOMIC_BYTES).then_some(Status::LOCAL_LENGTH_ERR);
        Some(())
    }

    fn decode_buffers(&mut self, elements: &[Element]) -> Option<()> {
        self.buffers = elements.iter().map(send_buffer).collect();
        let total = total_length(&self.buffers);
        self.error = (total > MAX_MESSAGE_BYTES.into()).then_some(Status::LOCAL_LENGTH_ERR);
        (elements.len() <= MAX_SGES && total as u32 == self.target.length).then_some(())
    }
}

impl Wqe for RqWqe {
    const KIND: RecordKind = RecordKind::RqWqe;
    const MALFORMED: Violation = Violation::MalformedRecvWqe;

    fn elements(first: &Element) -> Option<usize> {
        let count = view::<RdmaRqSge>(first).flags.num_sges() as usize;
        (1..=MAX_SGES).contains(&count).then_some(count)
    }

    fn decode(image: &[Element]) -> Option<Self> {
        let buffer = |element| {
            let sge: RdmaRqSge = view(element);
            Target { address: sge.addr.get(), key: sge.flags.l_key(), length: sge.length.get() }
        };
        Some(Self(Receive { buffers: image.iter().map(buffer).collect(), ..Receive::default() }))
    }

    fn unreadable() -> Self {
        Self(Receive { unreadable: true, ..Receive::default() })
    }
}

impl Wqe for SrqWqe {
    const KIND: RecordKind = RecordKind::SrqWqe;
    const MALFORMED: Violation = Violation::MalformedRecvWqe;

    fn elements(first: &Element) -> Option<usize> {
        let count = usize::from(view::<RdmaSrqWqeHeader>(first).num_sges);
        (count <= MAX_SGES).then_some(1 + count)
    }

    fn decode(image: &[Element]) -> Option<Self> {
        let (header, sges) = image.split_first()?;
        let buffer = |element| {
            let sge: RdmaSrqSge = view(element);
            Target { address: sge.addr.get(), key: sge.l_key.get(), length: sge.length.get() }
        };
        let wr_id = view::<RdmaSrqWqeHeader>(header).wr_id.get();
        Some(Self(Receive { wr_id, buffers: sges.iter().map(buffer).collect(), unreadable: false }))
    }

    fn unreadable() -> Self {
        Self(RqWqe::unreadable().0)
    }
}
