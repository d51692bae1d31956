//! Work requests, and their C form.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::{fmt, io};

use crate::sys::*;
use crate::{Remote, Sge};

/// What a send request does. Immediates are in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send,
    SendWithImm(u32),
    SendWithInv(u32),
    Write(Remote),
    WriteWithImm(Remote, u32),
    Read(Remote),
    CompareSwap { target: Remote, compare: u64, swap: u64 },
    FetchAdd { target: Remote, add: u64 },
}

#[derive(Clone, Debug)]
pub struct SendWr<'a> {
    pub id: u64,
    pub op: Op,
    pub sges: Vec<Sge<'a>>,
    /// `IBV_SEND_*`.
    pub flags: u32,
    /// The peer's SRQ, on an XRC QP.
    pub remote_srq: u32,
}

#[derive(Clone, Debug)]
pub struct RecvWr<'a> {
    pub id: u64,
    pub sges: Vec<Sge<'a>>,
}

/// A refused post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PostError {
    /// What the provider returned.
    pub code: i32,
    /// The request that `bad_wr` named, if it named one.
    pub index: Option<usize>,
}

impl Op {
    /// The opcode of the sender's completion.
    pub fn completes_as(self) -> ibv_wc_opcode {
        match self {
            Op::Send | Op::SendWithImm(_) | Op::SendWithInv(_) => IBV_WC_SEND,
            Op::Write(_) | Op::WriteWithImm(..) => IBV_WC_RDMA_WRITE,
            Op::Read(_) => IBV_WC_RDMA_READ,
            Op::CompareSwap { .. } => IBV_WC_COMP_SWAP,
            Op::FetchAdd { .. } => IBV_WC_FETCH_ADD,
        }
    }

    pub fn can_be_inline(self) -> bool {
        matches!(self.completes_as(), IBV_WC_SEND | IBV_WC_RDMA_WRITE)
    }

    pub fn consumes_receive(self) -> bool {
        self.completes_as() == IBV_WC_SEND || matches!(self, Op::WriteWithImm(..))
    }
}

impl<'a> SendWr<'a> {
    /// A signalled request.
    pub fn new(id: u64, op: Op, sges: impl Into<Vec<Sge<'a>>>) -> Self {
        Self { id, op, sges: sges.into(), flags: IBV_SEND_SIGNALED, remote_srq: 0 }
    }

    /// Adds `IBV_SEND_*` flags.
    #[must_use]
    pub fn with(self, flags: u32) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    #[must_use]
    pub fn inline(self) -> Self {
        self.with(IBV_SEND_INLINE)
    }

    #[must_use]
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags & !IBV_SEND_SIGNALED, ..self }
    }

    #[must_use]
    pub fn to_srq(self, remote_srq: u32) -> Self {
        Self { remote_srq, ..self }
    }

    fn to_c(&self) -> ibv_send_wr {
        let mut c = ibv_send_wr {
            wr_id: self.id,
            sg_list: sge_list(&self.sges),
            num_sge: self.sges.len() as c_int,
            send_flags: self.flags,
            ..Default::default()
        };
        c.qp_type.xrc.remote_srqn = self.remote_srq;
        c.opcode = match self.op {
            Op::Send => IBV_WR_SEND,
            Op::SendWithImm(_) => IBV_WR_SEND_WITH_IMM,
            Op::SendWithInv(_) => IBV_WR_SEND_WITH_INV,
            Op::Write(_) => IBV_WR_RDMA_WRITE,
            Op::WriteWithImm(..) => IBV_WR_RDMA_WRITE_WITH_IMM,
            Op::Read(_) => IBV_WR_RDMA_READ,
            Op::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
            Op::FetchAdd { .. } => IBV_WR_ATOMIC_FETCH_AND_ADD,
        };
        c.__bindgen_anon_1.imm_data = match self.op {
            Op::SendWithImm(immediate) | Op::WriteWithImm(_, immediate) => immediate.to_be(),
            Op::SendWithInv(key) => key,
            _ => 0,
        };
        match self.op {
            Op::Write(target) | Op::WriteWithImm(target, _) | Op::Read(target) => {
                (c.wr.rdma.remote_addr, c.wr.rdma.rkey) = (target.addr, target.rkey);
            }
            Op::CompareSwap { target, compare: operand, .. }
            | Op::FetchAdd { target, add: operand } => {
                (c.wr.atomic.remote_addr, c.wr.atomic.rkey) = (target.addr, target.rkey);
                c.wr.atomic.compare_add = operand;
            }
            _ => {}
        }
        if let Op::CompareSwap { swap, .. } = self.op {
            c.wr.atomic.swap = swap;
        }
        c
    }
}

impl<'a> RecvWr<'a> {
    pub fn new(id: u64, sges: impl Into<Vec<Sge<'a>>>) -> Self {
        Self { id, sges: sges.into() }
    }

    fn to_c(&self) -> ibv_recv_wr {
        let (sg_list, num_sge) = (sge_list(&self.sges), self.sges.len() as c_int);
        ibv_recv_wr { wr_id: self.id, next: null_mut(), sg_list, num_sge }
    }
}

/// Null when there are no SGEs, as C programs pass it.
pub(crate) fn sge_list(sges: &[Sge]) -> *mut ibv_sge {
    if sges.is_empty() { null_mut() } else { sges.as_ptr().cast_mut().cast() }
}

macro_rules! linked_list {
    ($list:ident, $request:ident, $c:ident) => {
        /// Requests linked for C, so that they can be posted many times with no allocation.
        pub struct $list<'a>(Vec<$c>, PhantomData<&'a [$request<'a>]>);

        impl<'a> $list<'a> {
            pub fn new(requests: &'a [$request<'a>]) -> Self {
                let mut list: Vec<_> = requests.iter().map($request::to_c).collect();
                let first = list.as_mut_ptr();
                for next in 1..list.len() {
                    // SAFETY: both indices are inside the vector, which never grows.
                    unsafe { (*first.add(next - 1)).next = first.add(next) };
                }
                Self(list, PhantomData)
            }

            /// The first request, which the others follow in memory; null if there is none.
            #[inline]
            pub fn raw(&mut self) -> *mut $c {
                if self.0.is_empty() { null_mut() } else { self.0.as_mut_ptr() }
            }

            /// Calls one of the posting verbs with the list and a `bad_wr`.
            #[inline]
            pub(crate) fn post(
                &mut self,
                verb: impl FnOnce(*mut $c, &mut *mut $c) -> c_int,
            ) -> Result<(), PostError> {
                let mut bad = null_mut();
                match verb(self.raw(), &mut bad) {
                    0 => Ok(()),
                    code => {
                        let index = self.0.iter().position(|request| std::ptr::eq(request, bad));
                        Err(PostError { code, index })
                    }
                }
            }
        }
    };
}

linked_list!(SendList, SendWr, ibv_send_wr);
linked_list!(RecvList, RecvWr, ibv_recv_wr);

impl fmt::Display for PostError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a request was refused: {}", io::Error::from_raw_os_error(self.code.abs()))
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for io::Error {
    fn from(error: PostError) -> Self {
        io::Error::other(error)
    }
}
