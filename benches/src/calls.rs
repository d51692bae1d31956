//! The measured calls, made as the inline functions of `verbs.h` make them.

use std::ptr::null_mut;

use qedr_client::sys::*;

/// Calls a function pointer that the object is known to have.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),*)) => {
        $table.$function.unwrap_unchecked()($($argument),*)
    };
}

#[inline(always)]
pub unsafe fn post_send(qp: *mut ibv_qp, list: *mut ibv_send_wr) {
    // SAFETY: the caller passes a live QP and a well-formed list.
    let status = unsafe { call!((*(*qp).context).ops, post_send(qp, list, &mut null_mut())) };
    assert!(status == 0);
}

/// Posts the same writes through `ibv_wr_*`.
#[inline(always)]
pub unsafe fn post_writes_extended(qp: *mut ibv_qp, mut list: *mut ibv_send_wr) {
    let qp = qp.cast::<ibv_qp_ex>();
    // SAFETY: the caller passes a live extended QP, and writes that have one SGE each.
    unsafe {
        call!(*qp, wr_start(qp));
        while let Some(wr) = list.as_ref() {
            ((*qp).wr_id, (*qp).wr_flags) = (wr.wr_id, wr.send_flags);
            call!(*qp, wr_rdma_write(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr));
            let ibv_sge { addr, length, lkey } = *wr.sg_list;
            if wr.send_flags & IBV_SEND_INLINE != 0 {
                call!(*qp, wr_set_inline_data(qp, addr as _, length as usize));
            } else {
                call!(*qp, wr_set_sge(qp, lkey, addr, length));
            }
            list = wr.next;
        }
        assert!(call!(*qp, wr_complete(qp)) == 0);
    }
}

#[inline(always)]
pub unsafe fn post_recv(qp: *mut ibv_qp, list: *mut ibv_recv_wr) {
    // SAFETY: the caller passes a live QP and a well-formed list.
    let status = unsafe { call!((*(*qp).context).ops, post_recv(qp, list, &mut null_mut())) };
    assert!(status == 0);
}

#[inline(always)]
pub unsafe fn post_srq_recv(srq: *mut ibv_srq, list: *mut ibv_recv_wr) {
    // SAFETY: the caller passes a live SRQ and a well-formed list.
    let status = unsafe { call!((*(*srq).context).ops, post_srq_recv(srq, list, &mut null_mut())) };
    assert!(status == 0);
}

#[inline(always)]
pub unsafe fn poll(cq: *mut ibv_cq, room: &mut [ibv_wc]) -> usize {
    // SAFETY: the caller passes a live CQ.
    unsafe {
        call!((*(*cq).context).ops, poll_cq(cq, room.len() as i32, room.as_mut_ptr())) as usize
    }
}

/// Runs `inside` while an extended poll is at the CQ's next completion.
pub unsafe fn in_open_poll(cq: *mut ibv_cq, inside: impl FnOnce()) {
    let cq = cq.cast::<ibv_cq_ex>();
    // SAFETY: the caller passes a live extended CQ. The poll is ended only after a success.
    unsafe {
        assert!(call!(*cq, start_poll(cq, &mut ibv_poll_cq_attr::default())) == 0);
        inside();
        call!(*cq, end_poll(cq));
    }
}

/// Reads each completion's id, status and length.
#[inline(always)]
pub unsafe fn poll_extended(cq: *mut ibv_cq, room: &mut [ibv_wc]) -> usize {
    let cq = cq.cast::<ibv_cq_ex>();
    // SAFETY: the caller passes a live extended CQ. Fields are read only after a success.
    unsafe {
        if call!(*cq, start_poll(cq, &mut ibv_poll_cq_attr::default())) != 0 {
            return 0;
        }
        let mut count = 0;
        loop {
            let wc = &mut room[count];
            (wc.wr_id, wc.status) = ((*cq).wr_id, (*cq).status);
            wc.byte_len = call!(*cq, read_byte_len(cq));
            count += 1;
            if count == room.len() || call!(*cq, next_poll(cq)) != 0 {
                call!(*cq, end_poll(cq));
                return count;
            }
        }
    }
}
