//! What the control verbs cost, outside the emulated kernel.

use std::io::{Error, Result};

use qedr_client::sys::*;
use qedr_client::*;
use qedr_tests::nowhere;
use serde::{Deserialize, Serialize};

use crate::kernel::{self, Cost};
use crate::meter::median;

/// Their median leaves out those that were preempted, and the first, which fills caches.
const REPEATS: usize = 15;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    Connection,
    ConnectionWithCq,
    RefusedConnection,
    UnusedQp,
    Device,
}

/// Each with a word for filters, and a description.
pub const TASKS: [(Task, &str, &str); 5] = [
    (Task::Connection, "control-connection", "A connection: create, INIT, RTR, RTS, ERR, destroy"),
    (Task::ConnectionWithCq, "control-cq", "The same, with a CQ of its own"),
    (
        Task::RefusedConnection,
        "control-refused",
        "A refused one: create, INIT, a receive, ERR, destroy",
    ),
    (Task::UnusedQp, "control-unused", "A QP that never leaves RESET"),
    (Task::Device, "control-device", "Opening and closing a device"),
];

pub fn cost(context: &Context, task: Task) -> Result<Cost> {
    let (pd, cq, link) = (context.alloc_pd()?, context.create_cq(256)?, Link::default());
    let memory = pd.register(4096)?;
    let receive = [RecvWr::new(0, [memory.sge(0, 64)])];
    let connection = |cq: &Cq| {
        let qp = pd.create_qp(&QpConfig::rc(cq))?;
        qp.connect(&nowhere(), &link)?;
        qp.move_to(IBV_QPS_ERR)
    };
    let once = || match task {
        Task::Connection => connection(&cq),
        Task::ConnectionWithCq => connection(&context.create_cq(256)?),
        Task::RefusedConnection => {
            let qp = pd.create_qp(&QpConfig::rc(&cq))?;
            qp.to_init(&link)?;
            qp.post_recv(&receive)?;
            qp.move_to(IBV_QPS_ERR)
        }
        Task::UnusedQp => pd.create_qp(&QpConfig::rc(&cq)).map(drop),
        Task::Device => open_and_close(context),
    };
    let costs = (0..REPEATS).map(|_| kernel::cost_outside(once)).collect::<Result<Vec<_>>>()?;
    let of = |figure: fn(&Cost) -> f64| median(costs.iter().map(figure).collect());
    let cost = Cost { nanoseconds: of(|it| it.nanoseconds), commands: of(|it| it.commands) };
    assert!(cost.commands > 0.0, "the calls into the kernel were not intercepted");
    Ok(cost)
}

/// `Context::open` would also list the devices, which is no work of the provider's.
fn open_and_close(context: &Context) -> Result<()> {
    let library = library()?;
    // SAFETY: an open context keeps its device alive, and the new one is closed once.
    unsafe {
        let other = (library.ibv_open_device)((*context.raw()).device);
        if other.is_null() || (library.ibv_close_device)(other) != 0 {
            return Err(Error::last_os_error());
        }
    }
    Ok(())
}
