//! Each object beside a simple account of it. Every call checks the one against the other.

mod arming;
mod cq;
mod qp;
mod queue;
mod srq;

pub use cq::ModelCq;
pub use qp::{Interface, ModelQp};
pub use queue::Queue;
pub use srq::ModelSrq;

use crate::verbs::Refused;

/// Where a list stops: at the first request that is invalid or finds no room.
fn first_refusal<T>(
    requests: &[T],
    room: usize,
    is_valid: impl Fn(&T) -> bool,
) -> Result<(), Refused> {
    for (index, request) in requests.iter().enumerate() {
        if !is_valid(request) {
            return Err((libc::EINVAL, index));
        } else if index == room {
            return Err((libc::ENOMEM, index));
        }
    }
    Ok(())
}

fn accepted<T>(requests: &[T], outcome: Result<(), Refused>) -> &[T] {
    &requests[..outcome.map_or_else(|(_, index)| index, |()| requests.len())]
}
