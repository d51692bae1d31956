//! Destroying QPs whose CQEs nobody has polled.

use std::io::Result;

use qedr_client::*;

use crate::meter::Meter;
use crate::nic::Nic;

const CQES_EACH: u32 = 16;

/// Nanoseconds for each QP, with the emulated kernel's part.
pub fn cost(context: &Context, count: u32) -> Result<f64> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(count * CQES_EACH)?);
    let config = QpConfig { send_depth: CQES_EACH, recv_depth: 1, ..QpConfig::rc(&cq) };
    let qps = (0..count).map(|_| pd.create_qp(&config)).collect::<Result<Vec<_>>>()?;
    let mut nic = Nic::connect(&cq, &qps, false)?;
    for (index, qp) in (0..CQES_EACH).flat_map(|_| qps.iter().enumerate()) {
        qp.post_send(&[SendWr::new(0, Op::Send, [])])?;
        nic.finish_sends(index, 1, false)?;
    }
    let mut meter = Meter::new(false);
    meter.measure(qps.len(), || drop(qps));
    Ok(meter.per_request())
}
