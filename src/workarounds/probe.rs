//! Finding out whether the kernel frees a QP's number at RESET, as Linux does and Marvell's driver
//! does not. Nothing that the kernel reports tells the two apart, so we try it.
//!
//! A *round* creates a few spares, and resets each before it creates the next. If one gets the
//! number of an earlier one that still exists, the kernel frees numbers. If none does, another
//! process may have taken each freed number first. So we believe that the kernel keeps numbers when
//! two rounds get the same ones. To fake that, the other process would have to win every race, and
//! then give every number back between the rounds.

use rdma_core_sys::verbs::IBV_QPS_RESET;

use super::spare::{Spare, Spares};
use crate::kernel::qp::insist;
use crate::os::error::Result;

const SPARES_PER_ROUND: usize = 8;
const MOST_ROUNDS: usize = 16;

/// What the kernel's RESET does with a number.
#[derive(Clone, Copy, PartialEq)]
pub enum AtReset {
    Freed,
    Kept,
}

/// The numbers that a round's spares had, in order.
type Round = [Option<u32>; SPARES_PER_ROUND];

pub fn run(spares: &Spares) -> Result<AtReset> {
    let mut previous = None;
    for _ in 0..MOST_ROUNDS {
        match insist(|| run_round(spares))? {
            None => return Ok(AtReset::Freed),
            round if round == previous => break,
            round => previous = round,
        }
    }
    Ok(AtReset::Kept)
}

/// Returns `None` if two spares had the same number. No number leaks: one kind of kernel frees each
/// at the RESET, and the other when the spare is dropped.
fn run_round(spares: &Spares) -> Result<Option<Round>> {
    let mut made = [const { None }; SPARES_PER_ROUND];
    for count in 0..SPARES_PER_ROUND {
        let spare = match spares.create() {
            // A port or a cgroup that is nearly full allows only a short round.
            Err(_) if count >= 2 => break,
            spare => spare?,
        };
        if let Err(error) = spare.qp().move_to(IBV_QPS_RESET) {
            return spare.parked().and(Err(error));
        }
        if made.iter().flatten().map(Spare::number).any(|earlier| earlier == spare.number()) {
            return Ok(None);
        }
        made.get_mut(count).map(|place| place.insert(spare));
    }
    Ok(Some(made.map(|spare| spare.as_ref().map(Spare::number))))
}
