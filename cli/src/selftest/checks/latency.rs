//! Half the round trip of a SEND ping-pong.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qedr_client::sys::{IBV_WC_SUCCESS, ibv_wc};
use qedr_client::{Completion, Cq, Op, Qp, RecvList, RecvWr, Region, SendList, SendWr};
use serde::{Deserialize, Serialize};

use super::lane;
use crate::selftest::end::End;
use crate::selftest::ports::Bursts;

const LONGEST: usize = 4096;
const MESSAGES: [(usize, bool); 4] = [(8, true), (64, true), (64, false), (LONGEST, false)];
/// MPI libraries and UCX ask for a completion about this seldom.
const SELDOM: usize = 64;
const WARM_UP: usize = 20;
/// Longer than a round trip on hardware, so that the measurement there makes no system call.
const SPIN: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PingPong {
    length: usize,
    is_inline: bool,
    /// One send in this many asks for a completion.
    signal_interval: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub length: usize,
    #[serde(rename = "inline")]
    pub is_inline: bool,
    pub median_us: f64,
    pub p99_us: f64,
}

struct Connection {
    qp: Qp,
    cq: Cq,
    memory: Region,
}

/// Gives the times of several sizes, with every send signalled.
pub fn check(end: &End) -> Result<Vec<Latency>> {
    let latencies = measure(end, &MESSAGES.map(|(bytes, how)| PingPong::signalled(bytes, how)))?;
    // This is timed later, against stock. Here it only has to work.
    measure(end, &[PingPong::seldom_signalled(64, end.bursts())]).map(|_| latencies)
}

pub fn measure(end: &End, ping_pongs: &[PingPong]) -> Result<Vec<Latency>> {
    let cq = end.create_cq(2)?;
    let qp = end.create_qp(&lane::rc_config(&cq, 2 * SELDOM))?;
    let memory = end.pd.register(2 * LONGEST).context("cannot register memory")?;
    end.connect(&qp)?;
    let connection = Connection { qp, cq, memory };
    let time = |ping_pong: &PingPong| {
        let mut times = end.peer.agree(ping_pong.run(end, &connection))?;
        times.sort_by(f64::total_cmp);
        let percentile = |n| times[times.len() * n / 100];
        let PingPong { length, is_inline, .. } = *ping_pong;
        Ok(Latency { length, is_inline, median_us: percentile(50), p99_us: percentile(99) })
    };
    ping_pongs.iter().map(time).collect()
}

impl PingPong {
    pub fn signalled(length: usize, is_inline: bool) -> Self {
        Self { length, is_inline, signal_interval: 1 }
    }

    /// Of messages that can be bursts on this link.
    pub fn seldom_signalled(length: usize, bursts: Bursts) -> Self {
        Self { length, is_inline: bursts.edpm, signal_interval: SELDOM }
    }

    /// Each end times its own cycles, which are the same round trips.
    fn run(&self, end: &End, on: &Connection) -> Result<Vec<f64>> {
        let is_emulated = end.ports().iter().any(|port| port.emulated);
        let exchanges = if is_emulated { SELDOM } else { 10_000 };
        let spin = if is_emulated { Duration::ZERO } else { SPIN };
        let send = SendWr::new(0, Op::Send, [on.memory.sge(0, self.length)]);
        let signalled = [if self.is_inline { send.inline() } else { send }];
        let unsignalled = signalled.clone().map(SendWr::unsignalled);
        let receive = [RecvWr::new(0, [on.memory.sge(LONGEST, self.length)])];
        let (mut signalled, mut unsignalled) =
            (SendList::new(&signalled), SendList::new(&unsignalled));
        let mut receive = RecvList::new(&receive);
        end.peer.agree(on.qp.post_recv_list(&mut receive).map_err(Into::into))?;

        let mut times = Vec::with_capacity(WARM_UP + exchanges);
        if !end.is_first {
            wait(on, 1, spin, end.patience)?;
        }
        for left in (0..WARM_UP + exchanges).rev() {
            let start = Instant::now();
            let expects_message = end.is_first || left > 0;
            if expects_message && !(end.is_first && times.is_empty()) {
                on.qp.post_recv_list(&mut receive)?;
            }
            let is_signalled = left % self.signal_interval == 0;
            on.qp.post_send_list(if is_signalled { &mut signalled } else { &mut unsignalled })?;
            // Waiting for our own send too leaves the queue idle, which DPM needs.
            wait(on, usize::from(is_signalled) + usize::from(expects_message), spin, end.patience)?;
            if expects_message {
                times.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
            }
        }
        Ok(times.split_off(WARM_UP))
    }
}

/// Unlike `End::next`, this does not allocate, and enters the kernel only after `spin`.
fn wait(on: &Connection, mut count: usize, spin: Duration, patience: Duration) -> Result<()> {
    let (mut done, start) = ([ibv_wc::default()], Instant::now());
    let mut waited = Duration::ZERO;
    while count > 0 {
        if on.cq.poll_into(&mut done)? == 1 {
            ensure!(done[0].status == IBV_WC_SUCCESS, Completion::from(&done[0]).status_text());
            count -= 1;
        } else {
            // By the time before this poll, so that a thread that was not scheduled gets a last look.
            ensure!(waited < patience, "the ping-pong stalled");
            if waited > spin {
                std::thread::yield_now();
            }
            waited = start.elapsed();
        }
    }
    Ok(())
}
