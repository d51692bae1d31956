//! Destroying QPs whose CQEs nobody has polled.

use std::io::Result;

use qedr_client::*;
use qedr_tests::ScriptedNic;

use crate::meter::Meter;

const CQES_EACH: u32 = 16;

/// Nanoseconds for each QP, with the emulated kernel's part.
pub fn cost(context: &Context, count: u32) -> Result<f64> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(count * CQES_EACH)?);
    let config = QpConfig { send_depth: CQES_EACH, recv_depth: 1, ..QpConfig::rc(&cq) };
    let qps = (0..count).map(|_| pd.create_qp(&config)).collect::<Result<Vec<_>>>()?;
    let mut nic = ScriptedNic::connect(&cq, &qps)?;
    for (index, qp) in (0..CQES_EACH).flat_map(|_| qps.iter().enumerate()) {
        qp.post_send(&[SendWr::new(0, Op::Send, [])])?;
        nic.finish_next(index, 1);
    }
    let mut meter = Meter::new(false);
    meter.measure(qps.len(), || drop(qps));
    Ok(meter.per_request())
}
