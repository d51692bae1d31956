//! Half the round trip of a SEND ping-pong.

use std::time::Instant;

use anyhow::{Result, ensure};
use qedr_client::sys::{IBV_WC_SUCCESS, ibv_wc};
use qedr_client::{Completion, Op, RecvList, RecvWr, SendList, SendWr};
use serde::{Deserialize, Serialize};

use super::checks::{COMPLETION_TIMEOUT, SINK, SOURCE};
use super::end::{Connection, End};

const MESSAGES: [(usize, bool); 4] = [(8, true), (64, true), (64, false), (4096, false)];
const WARM_UP: usize = 50;

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub length: usize,
    pub is_inline: bool,
    pub median_us: f64,
    pub p99_us: f64,
}

pub fn measure(end: &End) -> Result<Vec<Latency>> {
    let connection = end.connect()?;
    let mut latencies = Vec::new();
    for (length, is_inline) in MESSAGES {
        let mut times = end.peer.agree(ping_pong(end, &connection, length, is_inline))?;
        times.sort_by(f64::total_cmp);
        let percentile = |n| times[times.len() * n / 100];
        latencies.push(Latency {
            length,
            is_inline,
            median_us: percentile(50),
            p99_us: percentile(99),
        });
    }
    Ok(latencies)
}

/// Each end times its own cycles, which are the same round trips.
fn ping_pong(end: &End, on: &Connection, length: usize, is_inline: bool) -> Result<Vec<f64>> {
    let is_emulated = end.ours.is_emulated || end.theirs.is_emulated;
    let exchanges = if is_emulated { 200 } else { 10_000 };
    let send = SendWr::new(0, Op::Send, [end.memory.sge(SOURCE, length)]);
    let send = [if is_inline { send.inline() } else { send }];
    let receive = [RecvWr::new(0, [end.memory.sge(SINK, length)])];
    let (mut send, mut receive) = (SendList::new(&send), RecvList::new(&receive));
    end.peer.agree(on.qp.post_recv_list(&mut receive).map_err(Into::into))?;

    let mut times = Vec::with_capacity(WARM_UP + exchanges);
    if !end.is_first {
        wait(on, 1, is_emulated)?;
    }
    for left in (0..WARM_UP + exchanges).rev() {
        let start = Instant::now();
        let expects_message = end.is_first || left > 0;
        if expects_message && !(end.is_first && times.is_empty()) {
            on.qp.post_recv_list(&mut receive)?;
        }
        on.qp.post_send_list(&mut send)?;
        // Waiting for our own send too leaves the queue idle, which DPM needs.
        wait(on, 1 + usize::from(expects_message), is_emulated)?;
        if expects_message {
            times.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
        }
    }
    Ok(times.split_off(WARM_UP))
}

/// Unlike `Cq::wait`, this neither allocates nor, on hardware, enters the kernel.
fn wait(on: &Connection, mut count: usize, is_emulated: bool) -> Result<()> {
    let (mut done, start) = ([ibv_wc::default()], Instant::now());
    while count > 0 {
        if on.cq.poll_into(&mut done)? == 1 {
            ensure!(done[0].status == IBV_WC_SUCCESS, Completion::from(&done[0]).status_text());
            count -= 1;
        } else {
            ensure!(start.elapsed() < COMPLETION_TIMEOUT, "the ping-pong stalled");
            if is_emulated {
                std::thread::yield_now();
            }
        }
    }
    Ok(())
}
