//! Bytes for each object: the heap that it takes, its rings and its recovery records.

use std::io::Result;

use qedr_client::{Context, QpConfig};
use qedr_emu_api::RingInfo;
use qedr_tests::{CqRing, qp_info};

const COPIES: usize = 64;

fn heap() -> usize {
    // SAFETY: no preconditions.
    let malloc = unsafe { libc::mallinfo2() };
    malloc.uordblks + malloc.hblkhd
}

/// The heap that one takes, with the emulator's record of it, and all the copies.
fn heap_for<T>(create: impl Fn() -> Result<T>) -> Result<(f64, Vec<T>)> {
    let mut copies = Vec::with_capacity(COPIES);
    let before = heap();
    for _ in 0..COPIES {
        copies.push(create()?);
    }
    Ok(((heap() - before) as f64 / COPIES as f64, copies))
}

fn mapped(ring: RingInfo, record: Option<u64>) -> f64 {
    (ring.bytes + record.map_or(0, |_| 4096)) as f64
}

pub fn context() -> Result<f64> {
    Ok(heap_for(|| Context::open_index(0))?.0)
}

pub fn cq(context: &Context, depth: u32) -> Result<f64> {
    let (heap, cqs) = heap_for(|| context.create_cq(depth))?;
    let info = CqRing::of(&cqs[0]).info;
    Ok(heap + mapped(info.ring, info.record))
}

pub fn qp(context: &Context, depth: u32) -> Result<f64> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(1)?);
    let config = QpConfig { send_depth: depth, recv_depth: depth, ..QpConfig::rc(&cq) };
    let (heap, qps) = heap_for(|| pd.create_qp(&config))?;
    let info = qp_info(&qps[0]);
    let queues = [info.sq, info.rq].into_iter().flatten();
    Ok(heap + queues.map(|queue| mapped(queue.ring, queue.record)).sum::<f64>())
}
