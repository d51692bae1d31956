//! Calls the provider as a C program would.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};

use qedr_rs::verbs::object::Object;
use qedr_rs::verbs::{poll, post_recv, post_send};
use rdma_core_sys::verbs::*;

use crate::device::{Cq, Qp, Srq};
use crate::request::{Buffer, Opcode, Receive, Send};

/// The errno, and the index of `bad_wr`.
pub type Refused = (i32, usize);

/// The fields of an `ibv_wc` that can be other than zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: ibv_wc_status,
    pub opcode: ibv_wc_opcode,
    pub length: u32,
    /// As the verbs give it: an immediate is big-endian.
    pub imm_or_rkey: u32,
    pub flags: u32,
    pub qp_num: u32,
    pub src_qp: u32,
}

/// Calls a function of an extended QP or CQ.
macro_rules! call {
    ($object:ident . $function:ident($($argument:expr),*)) => {
        (*$object).$function.unwrap()($object, $($argument),*)
    };
}

/// Calls an entry point as libibverbs does, with pointers for its arguments.
macro_rules! op {
    ($function:expr, $($argument:expr => $type:ty),*) => {
        std::mem::transmute::<*const (), unsafe extern "C" fn($($type),*) -> c_int>($function as _)($($argument),*)
    };
}

/// SGEs, and the exactly sized allocations that inline ones name, so that a sanitizer sees an overread.
struct Sges {
    list: Vec<ibv_sge>,
    _data: Vec<Box<[u8]>>,
}

impl Sges {
    fn new(buffers: &[Buffer], inline: bool) -> Self {
        let data: Vec<_> = buffers.iter().filter(|_| inline).map(Buffer::bytes).collect();
        let sge = |(index, buffer): (usize, &Buffer)| ibv_sge {
            addr: data.get(index).map_or(buffer.address, |d| d.as_ptr().expose_provenance() as u64),
            length: buffer.length,
            lkey: buffer.key,
        };
        Self { list: buffers.iter().enumerate().map(sge).collect(), _data: data }
    }

    fn pointer(&self) -> *mut ibv_sge {
        if self.list.is_empty() { null_mut() } else { self.list.as_ptr().cast_mut() }
    }
}

fn flags(request: &Send) -> u32 {
    let flag = |set, flag| if set { flag } else { 0 };
    flag(request.signalled, IBV_SEND_SIGNALED)
        | flag(request.solicited, IBV_SEND_SOLICITED)
        | flag(request.fence, IBV_SEND_FENCE)
        | flag(request.inline, IBV_SEND_INLINE)
}

/// Fields that the opcode does not use are filled too, and must not reach the NIC.
fn send_wr(request: &Send, sges: &Sges) -> ibv_send_wr {
    let mut wr = ibv_send_wr {
        wr_id: request.id,
        sg_list: sges.pointer(),
        num_sge: sges.list.len() as c_int,
        send_flags: flags(request),
        ..Default::default()
    };
    wr.opcode = match request.opcode {
        Opcode::Send => IBV_WR_SEND,
        Opcode::SendWithImm => IBV_WR_SEND_WITH_IMM,
        Opcode::SendWithInv => IBV_WR_SEND_WITH_INV,
        Opcode::Write => IBV_WR_RDMA_WRITE,
        Opcode::WriteWithImm => IBV_WR_RDMA_WRITE_WITH_IMM,
        Opcode::Read => IBV_WR_RDMA_READ,
        Opcode::CompareSwap => IBV_WR_ATOMIC_CMP_AND_SWP,
        Opcode::FetchAdd => IBV_WR_ATOMIC_FETCH_AND_ADD,
        Opcode::Unknown(2) => u32::MAX,
        Opcode::Unknown(offset) => IBV_WR_LOCAL_INV + u32::from(offset),
    };
    let imm_or_rkey = request.imm_or_rkey;
    wr.__bindgen_anon_1.imm_data =
        if request.opcode.has_immediate() { imm_or_rkey.to_be() } else { imm_or_rkey };
    wr.qp_type.xrc.remote_srqn = request.remote_srq;
    (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (request.remote_address, request.remote_key);
    (wr.wr.atomic.compare_add, wr.wr.atomic.swap) = (request.compare_or_add, request.swap);
    if !request.opcode.is_atomic() {
        wr.wr.rdma.rkey = request.remote_key;
    }
    wr
}

/// Links `list` by the field that `next` gives, and posts it.
fn post<T>(
    mut list: Vec<T>,
    next: fn(&mut T) -> &mut *mut T,
    verb: impl FnOnce(*mut T, &mut *mut T) -> c_int,
) -> Result<(), Refused> {
    let mut head = null_mut();
    for request in list.iter_mut().rev() {
        *next(request) = head;
        head = request;
    }
    let mut bad = without_provenance_mut(1);
    match verb(head, &mut bad) {
        0 => Ok(()),
        errno => Err((errno, list.iter().position(|wr| std::ptr::eq(wr, bad)).expect("bad_wr"))),
    }
}

fn post_receives(
    requests: &[Receive],
    verb: impl FnOnce(*mut ibv_recv_wr, &mut *mut ibv_recv_wr) -> c_int,
) -> Result<(), Refused> {
    let sges: Vec<_> = requests.iter().map(|request| Sges::new(&request.buffers, false)).collect();
    let wr = |(request, sges): (&Receive, &Sges)| ibv_recv_wr {
        wr_id: request.id,
        next: null_mut(),
        sg_list: sges.pointer(),
        num_sge: sges.list.len() as c_int,
    };
    post(requests.iter().zip(&sges).map(wr).collect(), |wr| &mut wr.next, verb)
}

impl Qp {
    pub fn post_send(&self, requests: &[Send]) -> Result<(), Refused> {
        let sges: Vec<_> = requests.iter().map(|r| Sges::new(&r.buffers, r.is_inline())).collect();
        let list = requests.iter().zip(&sges).map(|(r, sges)| send_wr(r, sges)).collect();
        let (verb, qp) = (post_send::post_send as *const (), self.object.0);
        // SAFETY: the QP is live and the list is well formed.
        post(
            list,
            |wr| &mut wr.next,
            |wr, bad| unsafe { op!(verb, qp => _, wr => _, bad => &mut _) },
        )
    }

    pub fn start_batch(&self) {
        let qp = self.object.0.cast::<ibv_qp_ex>();
        // SAFETY: the QP is live.
        unsafe { call!(qp.wr_start()) }
    }

    /// `ibv_wr_*` has no way to give an unknown opcode.
    pub fn add_to_batch(&self, request: &Send) {
        // SAFETY: the QP is live, and no other thread has a batch open on it.
        unsafe { add_to_batch(self.object.0.cast(), request) }
    }

    pub fn end_batch(&self, abort: bool) -> Result<(), i32> {
        let qp = self.object.0.cast::<ibv_qp_ex>();
        // SAFETY: the QP is live, and no other thread has a batch open on it.
        unsafe {
            if abort {
                call!(qp.wr_abort());
                return Ok(());
            }
            match call!(qp.wr_complete()) {
                0 => Ok(()),
                errno => Err(errno),
            }
        }
    }

    pub fn post_recv(&self, requests: &[Receive]) -> Result<(), Refused> {
        // SAFETY: the QP is live and the list is well formed.
        post_receives(requests, |wr, bad| unsafe {
            op!(post_recv::post_recv, self.object.0 => _, wr => _, bad => &mut _)
        })
    }
}

/// The request's data is freed at once, as the verbs allow.
unsafe fn add_to_batch(qp: *mut ibv_qp_ex, request: &Send) {
    let Send { remote_key: key, remote_address: address, imm_or_rkey, compare_or_add, .. } =
        *request;
    let sges = Sges::new(&request.buffers, request.is_inline());
    let piece = |sge: &ibv_sge| ibv_data_buf { addr: sge.addr as _, length: sge.length as usize };
    let pieces: Vec<_> = sges.list.iter().map(piece).collect();
    // SAFETY: the caller has started a batch, and each list comes with its length.
    unsafe {
        ((*qp).wr_id, (*qp).wr_flags) = (request.id, flags(request) & !IBV_SEND_INLINE);
        match request.opcode {
            Opcode::Send => call!(qp.wr_send()),
            Opcode::SendWithImm => call!(qp.wr_send_imm(imm_or_rkey.to_be())),
            Opcode::SendWithInv => call!(qp.wr_send_inv(imm_or_rkey)),
            Opcode::Write => call!(qp.wr_rdma_write(key, address)),
            Opcode::WriteWithImm => call!(qp.wr_rdma_write_imm(key, address, imm_or_rkey.to_be())),
            Opcode::Read => call!(qp.wr_rdma_read(key, address)),
            Opcode::CompareSwap => {
                call!(qp.wr_atomic_cmp_swp(key, address, compare_or_add, request.swap));
            }
            Opcode::FetchAdd => call!(qp.wr_atomic_fetch_add(key, address, compare_or_add)),
            Opcode::Unknown(_) => unreachable!("a batch has no unknown opcodes"),
        }
        // The setters may come in either order.
        if request.id.is_multiple_of(2) {
            call!(qp.wr_set_xrc_srqn(request.remote_srq));
        }
        match (request.is_inline(), &sges.list[..]) {
            (true, [_]) => call!(qp.wr_set_inline_data(pieces[0].addr, pieces[0].length)),
            (true, _) => call!(qp.wr_set_inline_data_list(pieces.len(), pieces.as_ptr())),
            (false, [only]) => call!(qp.wr_set_sge(only.lkey, only.addr, only.length)),
            (false, all) => call!(qp.wr_set_sge_list(all.len(), sges.pointer())),
        }
        if !request.id.is_multiple_of(2) {
            call!(qp.wr_set_xrc_srqn(request.remote_srq));
        }
    }
}

impl Srq {
    pub fn post(&self, requests: &[Receive]) -> Result<(), Refused> {
        // SAFETY: the SRQ is live and the list is well formed.
        post_receives(requests, |wr, bad| unsafe {
            op!(post_recv::post_srq_recv, self.object.0 => _, wr => _, bad => &mut _)
        })
    }
}

impl Cq {
    /// One `ibv_poll_cq`.
    pub fn poll(&self, room: usize) -> Vec<Completion> {
        let mut array = vec![ibv_wc { vendor_err: 1, slid: 1, ..Default::default() }; room];
        // SAFETY: the CQ is live and the array has the room.
        let count = unsafe {
            op!(poll::poll_cq, self.object.0 => _, room as c_int => _, array.as_mut_ptr() => _)
        };
        let convert = |wc: &ibv_wc| {
            assert_eq!((wc.vendor_err, wc.slid), (0, 0), "every field is written");
            Completion {
                id: wc.wr_id,
                status: wc.status,
                opcode: wc.opcode,
                length: wc.byte_len,
                // SAFETY: both members are integers.
                imm_or_rkey: unsafe { wc.__bindgen_anon_1.imm_data },
                flags: wc.wc_flags,
                qp_num: wc.qp_num,
                src_qp: wc.src_qp,
            }
        };
        array[..count as usize].iter().map(convert).collect()
    }

    /// `ibv_start_poll`, or `ibv_next_poll` if this thread's poll `is_open`.
    pub fn poll_next(&self, is_open: bool) -> Option<Completion> {
        let cq = self.object.0.cast::<ibv_cq_ex>();
        // SAFETY: the CQ is live, and fields are read only after a success.
        unsafe {
            let status = match is_open {
                false => call!(cq.start_poll(&mut ibv_poll_cq_attr::default())),
                true => call!(cq.next_poll()),
            };
            assert!([0, libc::ENOENT].contains(&status));
            (status == 0).then(|| Completion {
                id: (*cq).wr_id,
                status: (*cq).status,
                opcode: call!(cq.read_opcode()),
                length: call!(cq.read_byte_len()),
                imm_or_rkey: call!(cq.read_imm_data()),
                flags: call!(cq.read_wc_flags()),
                qp_num: call!(cq.read_qp_num()),
                src_qp: call!(cq.read_src_qp()),
            })
        }
    }

    pub fn end_poll(&self) {
        let cq = self.object.0.cast::<ibv_cq_ex>();
        // SAFETY: the CQ is live, and no other thread has a poll open on it.
        unsafe { call!(cq.end_poll()) }
    }

    pub fn arm(&self, solicited_only: bool) {
        // SAFETY: the CQ is live.
        let status =
            unsafe { op!(poll::req_notify_cq, self.object.0 => _, solicited_only.into() => c_int) };
        assert_eq!(status, 0);
    }

    /// What `ibv_get_cq_event` tells the provider.
    pub fn event(&self) {
        // SAFETY: the CQ is live, and this is how an entry point receives it.
        poll::cq_event(unsafe { std::mem::transmute::<*mut ibv_cq, Object<_>>(self.object.0) });
    }
}
