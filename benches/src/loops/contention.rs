//! Two threads that each post on a QP of their own, and a third that polls the CQ of both.

use std::io::Result;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use qedr_client::sys::*;
use qedr_client::*;
use qedr_tests::ScriptedNic;
use qedr_tests::loops::{DEPTH, MESSAGE_BYTES, POLL_ENTRIES};
use serde::{Deserialize, Serialize};

use crate::calls;

const SAMPLE: Duration = Duration::from_millis(60);
const SIGNAL_EVERY: u64 = 16;
/// What a poster may have outstanding.
const WINDOW: u64 = DEPTH as u64;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Contention {
    pub messages_per_microsecond: f64,
    /// The 99.9th percentile, with one reading of the clock.
    pub slow_poll_nanoseconds: f64,
}

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

#[derive(Default)]
struct Progress {
    posted: [Count; 2],
    completed: [Count; 2],
    is_over: AtomicBool,
}

pub fn measure(context: &Context) -> Result<Contention> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(DEPTH)?);
    let config = QpConfig { send_depth: DEPTH, ..QpConfig::rc(&cq) };
    let (qps, memory) = ([pd.create_qp(&config)?, pd.create_qp(&config)?], pd.register(4096)?);
    let (mut nic, progress) = (ScriptedNic::connect(&cq, &qps)?, Progress::default());
    Ok(thread::scope(|scope| {
        for (index, qp) in qps.iter().enumerate() {
            let (memory, progress) = (&memory, &progress);
            scope.spawn(move || post(index, qp, memory, progress));
        }
        poll(&cq, &mut nic, &progress)
    }))
}

fn post(index: usize, qp: &Qp, memory: &Region, progress: &Progress) {
    let signalled = [SendWr::new(index as u64, Op::Send, [memory.sge(0, MESSAGE_BYTES)]).inline()];
    let unsignalled = [signalled[0].clone().unsignalled()];
    let mut lists = [&unsignalled, &signalled].map(|request| SendList::new(request));
    let mut posted = 0_u64;
    while !progress.is_over.load(Relaxed) {
        let limit = progress.completed[index].0.load(Acquire) + WINDOW;
        if posted == limit {
            thread::yield_now();
        }
        while posted < limit {
            posted += 1;
            let list = &mut lists[usize::from(posted.is_multiple_of(SIGNAL_EVERY))];
            // SAFETY: the QP is alive, and the list borrows its data.
            unsafe { calls::post_send(qp.raw(), list.raw()) };
            progress.posted[index].0.store(posted, Release);
        }
    }
}

/// This thread is the NIC too, between its polls.
fn poll(cq: &Cq, nic: &mut ScriptedNic, progress: &Progress) -> Contention {
    let (mut finished, mut completed) = ([0; 2], [0; 2]);
    let (mut completions, mut waits) = ([ibv_wc::default(); POLL_ENTRIES], Vec::new());
    let start = Instant::now();
    let lasted = loop {
        for (index, finished) in finished.iter_mut().enumerate() {
            let posted = progress.posted[index].0.load(Acquire);
            nic.finish_next(index, posted - *finished);
            *finished = posted;
        }
        let before = Instant::now();
        // SAFETY: the CQ is alive.
        let count = unsafe { calls::poll(cq.raw(), &mut completions) };
        if count == 0 {
            thread::yield_now();
        } else {
            waits.push(before.elapsed());
        }
        completions[..count].iter().for_each(|it| completed[it.wr_id as usize] += SIGNAL_EVERY);
        for (shared, completed) in progress.completed.iter().zip(completed) {
            shared.0.store(completed, Release);
        }
        if before - start > SAMPLE && !waits.is_empty() {
            break before - start;
        }
    };
    progress.is_over.store(true, Relaxed);
    waits.sort();
    Contention {
        messages_per_microsecond: completed.iter().sum::<u64>() as f64 / lasted.as_micros() as f64,
        slow_poll_nanoseconds: waits[waits.len() * 999 / 1000].as_nanos() as f64,
    }
}
