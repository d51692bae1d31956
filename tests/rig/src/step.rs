//! What a program or a NIC can do to a [`World`](crate::world::World).

use arbitrary::Arbitrary;

pub use crate::model::Interface;
use crate::request::{self, Receive, Send};
use crate::wire::{Cqe, CqeType};

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rc,
    RcWithSrq,
    Xrc,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct NewQp {
    pub kind: Kind,
    pub send_cq: u8,
    pub receive_cq: u8,
    /// The depth is 1 to 64.
    pub extra_depth: u8,
    pub signal_all: bool,
}

/// What a CQE is made to be about.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Aim {
    pub qp: u8,
    pub kind: CqeType,
    /// How many requests it completes, which may be one more than there are.
    pub requests: u8,
    /// Its status is overwritten with success.
    pub succeeds: bool,
}

/// Indices are taken modulo the number of objects.
#[derive(Arbitrary, Clone, Debug)]
pub enum Step {
    Send {
        qp: u8,
        interface: Interface,
        #[arbitrary(with = request::list)]
        requests: Vec<Send>,
    },
    /// These three leave a batch open across other steps. Each starts one if there is none.
    StartBatch {
        qp: u8,
    },
    AddToBatch {
        qp: u8,
        request: Send,
    },
    EndBatch {
        qp: u8,
        abort: bool,
    },
    Receive {
        qp: u8,
        #[arbitrary(with = request::list)]
        requests: Vec<Receive>,
    },
    SharedReceive {
        xrc: bool,
        #[arbitrary(with = request::list)]
        requests: Vec<Receive>,
    },
    /// Arbitrary bytes, addressed to a live queue in its own CQ.
    Complete(Aim, Cqe),
    /// As `Complete`, for a handle one bit off, or in the wrong CQ.
    Misdirect {
        aim: Aim,
        cqe: Cqe,
        bit: u8,
    },
    Garbage {
        cq: u8,
        cqe: Cqe,
    },
    Poll {
        cq: u8,
        room: u8,
        extended: bool,
    },
    /// Takes one completion, and leaves the extended poll open across other steps.
    NextPoll {
        cq: u8,
    },
    EndPoll {
        cq: u8,
    },
    Control(Control),
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Control {
    /// Destroys the QP and makes another.
    Replace {
        qp: u8,
        new: NewQp,
    },
    /// The kernel refuses to create a QP.
    FailToCreate {
        send_cq: u8,
        receive_cq: u8,
    },
    /// Through RESET and back to RTS.
    Restart {
        qp: u8,
    },
    /// The QP fails by itself, and its flush is polled during a RESET that the kernel then refuses.
    FailToReset {
        qp: u8,
    },
    /// The kernel refuses a transition that is not in its table.
    Enter {
        qp: u8,
        state: u8,
    },
    Loopback {
        qp: u8,
        on: bool,
    },
    ReplaceXrcSrq,
    Arm {
        cq: u8,
        solicited_only: bool,
    },
    Event {
        cq: u8,
    },
    /// Within the ring. [`growth`](crate::growth) has the rest.
    Resize {
        cq: u8,
        depth: u8,
    },
    /// The NIC drops the CQ's doorbells, or the kernel ends that by ringing the recovery record.
    DropOrRecover {
        cq: u8,
    },
}
