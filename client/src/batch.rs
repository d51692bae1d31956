//! The `ibv_wr_*` interface.

use std::io;
use std::mem::ManuallyDrop;

use crate::handle::{check, offered};
use crate::request::sge_list;
use crate::sys::*;
use crate::{Op, Qp, SendWr, Sge};

/// The requests between `ibv_wr_start` and `ibv_wr_complete`. Dropping it aborts them.
pub struct Batch<'a> {
    qp: &'a Qp,
    raw: *mut ibv_qp_ex,
}

macro_rules! call {
    ($batch:ident . $operation:ident($($argument:expr),*)) => {{
        // SAFETY: the batch borrows its QP and has been started.
        let operation = unsafe { (*$batch.raw).$operation };
        let operation = operation.expect(concat!("the QP has no ", stringify!($operation)));
        // SAFETY: as above; data is named by `Sge`s, which borrow it.
        unsafe { operation($batch.raw, $($argument),*) }
    }};
}

impl Qp {
    pub fn start_batch(&self) -> io::Result<Batch<'_>> {
        let batch = Batch { qp: self, raw: offered(self.raw_ex())? };
        call!(batch.wr_start());
        Ok(batch)
    }

    /// Posts through `ibv_wr_*` what [`Qp::post_send`] would post.
    pub fn post_batch(&self, requests: &[SendWr]) -> io::Result<()> {
        let mut batch = self.start_batch()?;
        requests.iter().for_each(|request| batch.push(request));
        batch.complete()
    }
}

impl Batch<'_> {
    /// Adds a whole request. One buffer goes through the single setters, others as lists.
    pub fn push(&mut self, request: &SendWr) {
        self.begin(request.id, request.op, request.flags & !IBV_SEND_INLINE);
        if self.qp.kind() == IBV_QPT_XRC_SEND {
            self.set_remote_srq(request.remote_srq);
        }
        if request.flags & IBV_SEND_INLINE != 0 && request.op.can_be_inline() {
            self.set_inline(&request.sges);
        } else {
            self.set_sges(&request.sges);
        }
    }

    /// Starts a request, which then needs its data.
    pub fn begin(&mut self, id: u64, op: Op, flags: u32) {
        // SAFETY: between start and complete these fields are the caller's.
        unsafe { ((*self.raw).wr_id, (*self.raw).wr_flags) = (id, flags) };
        match op {
            Op::Send => call!(self.wr_send()),
            Op::SendWithImm(immediate) => call!(self.wr_send_imm(immediate.to_be())),
            Op::SendWithInv(key) => call!(self.wr_send_inv(key)),
            Op::Write(to) => call!(self.wr_rdma_write(to.rkey, to.addr)),
            Op::WriteWithImm(to, immediate) => {
                call!(self.wr_rdma_write_imm(to.rkey, to.addr, immediate.to_be()));
            }
            Op::Read(from) => call!(self.wr_rdma_read(from.rkey, from.addr)),
            Op::CompareSwap { target, compare, swap } => {
                call!(self.wr_atomic_cmp_swp(target.rkey, target.addr, compare, swap));
            }
            Op::FetchAdd { target, add } => {
                call!(self.wr_atomic_fetch_add(target.rkey, target.addr, add));
            }
        }
    }

    pub fn set_remote_srq(&mut self, number: u32) {
        call!(self.wr_set_xrc_srqn(number));
    }

    pub fn set_sges(&mut self, sges: &[Sge]) {
        if let [only] = sges {
            let ibv_sge { addr, length, lkey } = only.raw();
            call!(self.wr_set_sge(lkey, addr, length));
        } else {
            call!(self.wr_set_sge_list(sges.len(), sge_list(sges)));
        }
    }

    pub fn set_inline(&mut self, pieces: &[Sge]) {
        let buffer = |piece: &Sge| ibv_data_buf {
            addr: piece.raw().addr as *mut _,
            length: piece.raw().length as usize,
        };
        if let [only] = pieces {
            let ibv_data_buf { addr, length } = buffer(only);
            call!(self.wr_set_inline_data(addr, length));
        } else {
            let buffers: Vec<_> = pieces.iter().map(buffer).collect();
            call!(self.wr_set_inline_data_list(buffers.len(), buffers.as_ptr()));
        }
    }

    pub fn complete(self) -> io::Result<()> {
        let batch = ManuallyDrop::new(self);
        check(call!(batch.wr_complete()))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        call!(self.wr_abort());
    }
}
