//! A handler of SIGTERM calls `exit` in the middle of a post or a poll, and an `atexit` function
//! then destroys the queues. POSIX does not allow this, but programs do it, and on stock they end.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use qedr_tests::ScriptedNic;
use serde::{Deserialize, Serialize};

use crate::support::*;

/// The exit codes of a process that got its signal, and of one whose verb returned first.
const TERMINATED: c_int = 42;
const RETURNED: c_int = 43;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Verb {
    Poll,
    Send,
    Receive,
    Arm,
    Batch,
    ExtendedPoll,
}

static QUEUES: OnceLock<(Qp, Cq)> = OnceLock::new();

extern "C" fn exit_at_once(_: c_int) {
    // SAFETY: the thread is in the provider's own code, so it has none of libc's locks.
    unsafe { libc::exit(TERMINATED) }
}

extern "C" fn destroy_queues() {
    let ((qp, cq), verbs) = (QUEUES.get().unwrap(), library().unwrap());
    // SAFETY: the verb that was using them never goes on, and a static is never dropped.
    let answers = unsafe { [(verbs.ibv_destroy_qp)(qp.raw()), (verbs.ibv_destroy_cq)(cq.raw())] };
    assert_eq!(answers, [0; 2]);
}

/// Gets SIGTERM after that many of the provider's instructions in `verb`, if it has as many.
fn run_until_terminated(verb: Verb, mut instructions: usize) {
    let Host { context, pd } = Host::open(0);
    let (channel, memory) = (context.create_channel().unwrap(), pd.register(4096).unwrap());
    let create_cq =
        if verb == Verb::ExtendedPoll { Context::create_cq_ex } else { Context::create_cq_on };
    let cq = create_cq(&context, 64, Some(&channel)).unwrap();
    let send_ops = if verb == Verb::Batch { ALL_SEND_OPS } else { 0 };
    let qp = pd.create_qp(&QpConfig { send_ops, ..QpConfig::rc(&cq) }).unwrap();
    let mut nic = ScriptedNic::connect(&cq, std::slice::from_ref(&qp)).unwrap();
    QUEUES.get_or_init(|| (qp.clone(), cq.clone()));

    // Each queue has an unpolled CQE, which its destruction must deal with.
    let sends = [SendWr::new(0, Op::Send, [memory.sge(0, 8)]).inline()];
    let receives = [RecvWr::new(0, [memory.sge(0, 8)])];
    qp.post_send(&sends).and_then(|()| qp.post_recv(&receives)).unwrap();
    nic.finish_next(0, 1);
    nic.deliver(Cqe::receive(&qp, 8));

    // SAFETY: both functions have the signatures that libc expects.
    unsafe {
        assert_eq!(libc::atexit(destroy_queues), 0);
        assert_ne!(libc::signal(libc::SIGTERM, exit_at_once as *const () as usize), libc::SIG_ERR);
    }
    // Little of the test's own code is left to step through.
    let (mut send_list, mut receive_list) = (SendList::new(&sends), RecvList::new(&receives));
    let mut completions = [ibv_wc::default(); 4];
    let call = || match verb {
        Verb::Poll => assert_eq!(cq.poll_into(&mut completions).unwrap(), 2),
        Verb::Send => qp.post_send_list(&mut send_list).unwrap(),
        Verb::Receive => qp.post_recv_list(&mut receive_list).unwrap(),
        Verb::Arm => cq.arm(false).unwrap(),
        Verb::Batch => qp.post_batch(&sends).unwrap(),
        Verb::ExtendedPoll => OpenPoll::start(&cq).advance(),
    };
    at_each_instruction(call, || {
        // SAFETY: the handler is in place, and does not return.
        instructions = instructions.checked_sub(1).unwrap_or_else(|| unsafe {
            libc::raise(libc::SIGTERM);
            libc::abort()
        });
        true
    });
}

/// The process opens the device itself, as a provider treats inherited queues differently.
fn exit_code(verb: Verb, instructions: usize) -> c_int {
    let mut status = 0;
    // SAFETY: the child has a copy of this thread's memory, and never returns to the test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            let run = catch_unwind(AssertUnwindSafe(|| run_until_terminated(verb, instructions)));
            libc::_exit(if run.is_ok() { RETURNED } else { 1 });
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    let signal = libc::WTERMSIG(status);
    assert!(libc::WIFEXITED(status), "signal {signal} after {instructions} instructions");
    libc::WEXITSTATUS(status)
}

fn ends_at_each_instruction(verb: Verb, providers: &[Provider]) {
    let body = Body::new(|verb| {
        let mut exits = (0..).map(|instructions| (instructions, exit_code(verb, instructions)));
        exits.find(|(_, code)| *code != TERMINATED).unwrap()
    });
    for provider in providers {
        let outcome = uncounted(on(*provider)).flags(["--inert"]).call(&body, verb).passed();
        let (instructions, code) = outcome.returned.unwrap();
        assert_eq!(code, RETURNED, "after {instructions} instructions\n{outcome}");
        assert!(instructions > 10, "the verb was hardly interrupted");
    }
}

#[test]
fn during_a_poll() {
    ends_at_each_instruction(Verb::Poll, &Provider::BOTH);
}

#[test]
fn during_the_post_of_a_send() {
    ends_at_each_instruction(Verb::Send, &Provider::BOTH);
}

#[test]
fn during_the_post_of_a_receive() {
    ends_at_each_instruction(Verb::Receive, &Provider::BOTH);
}

#[test]
fn during_an_arming() {
    ends_at_each_instruction(Verb::Arm, &Provider::BOTH);
}

/// Stock has neither batches nor extended polls.
#[test]
fn during_a_batch() {
    ends_at_each_instruction(Verb::Batch, &[Provider::Ours]);
}

#[test]
fn during_an_extended_poll() {
    ends_at_each_instruction(Verb::ExtendedPoll, &[Provider::Ours]);
}
