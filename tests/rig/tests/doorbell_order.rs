//! Stops a poll at its doorbell, to see what a poster on another CPU could do by then. loom cannot,
//! as it changes threads only at an atomic access.
#![cfg(all(target_arch = "x86_64", not(loom)))]
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::mpsc;

use qedr_rig::device::{Cq, Memory, Qp, QpSpec, Receiver, Settings};
use qedr_rig::request::{Receive, Send};
use qedr_rig::wire::{Cqe, CqeType};

type Probe = Box<dyn FnOnce()>;

thread_local!(static PROBE: Cell<Option<Probe>> = const { Cell::new(None) });

fn protect(memory: Memory, access: c_int) {
    let page = memory.pointer().map_addr(|address| address & !4095);
    // SAFETY: the page has only a CQ's register, whose next store `at_fault` lets through.
    assert_eq!(unsafe { libc::mprotect(page.cast(), 4096, access) }, 0);
}

extern "C" fn at_fault(_: c_int) {
    PROBE.take().expect("only a doorbell faults")();
}

/// Whether `post` succeeds just before the CQ's doorbell in `poll`, and just after the poll.
fn room_around_doorbell(kind: CqeType, post: fn(&Qp) -> bool, poll: fn(&Cq)) -> [bool; 2] {
    let settings = Settings::default();
    let cq = Cq::with_spare(settings, 0);
    let spec = QpSpec { number: 1, depth: 1, signal_all: true };
    let qp = Rc::new(Qp::new(settings, spec, &cq, Receiver::Own(&cq)));
    assert!(post(&qp));
    cq.write(0, Cqe::default().aimed(kind, qp.handle, 1).0);

    let (register, theirs, (tell, told)) = (cq.bell.register, qp.clone(), mpsc::channel());
    PROBE.set(Some(Box::new(move || {
        protect(register, libc::PROT_READ | libc::PROT_WRITE);
        tell.send(post(&theirs)).unwrap();
    })));
    protect(register, libc::PROT_READ);
    poll(&cq);
    [told.try_recv().expect("a CQ with no slack rings"), post(&qp)]
}

#[test]
fn a_slot_comes_back_only_after_the_cqs_doorbell() {
    // SAFETY: the handler interrupts only a store to a register, so it may allocate and post.
    unsafe { libc::signal(libc::SIGSEGV, at_fault as *const () as usize) };
    let send: fn(&Qp) -> bool = |qp| qp.post_send(&[Send::default()]).is_ok();
    let receive: fn(&Qp) -> bool = |qp| qp.post_recv(&[Receive::default()]).is_ok();
    let polls: [fn(&Cq); 2] =
        [|cq| _ = cq.poll(1), |cq| _ = cq.poll_next(false).inspect(|_| cq.end_poll())];
    for (kind, post) in [(CqeType::Requester, send), (CqeType::Rq, receive)] {
        for poll in polls {
            assert_eq!(room_around_doorbell(kind, post, poll), [false, true], "{kind:?}");
        }
    }
}
