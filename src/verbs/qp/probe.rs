//! Finding out whether the kernel frees a QP's number at RESET, by resetting spare QPs.
//!
//! If a spare gets the number of an earlier one that still exists, it does. The opposite has no such
//! proof, as another process may have taken each freed number first. But to make two rounds alike,
//! it would have to win every race, keep every number, and give them all back between the rounds.

use rdma_core_sys::verbs::IBV_QPS_RESET;

use super::spare::{Spare, Spares};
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
        // The second try is because a reuse that has no answer may wait seconds for its number.
        match reset_spares(spares).or_else(|_| reset_spares(spares))? {
            None => return Ok(AtReset::Freed),
            round if round == previous => break,
            round => previous = round,
        }
    }
    Ok(AtReset::Kept)
}

/// `None` if two had the same number. None leaks: one kind of kernel frees each number at the RESET,
/// and the other when the spare is dropped.
fn reset_spares(spares: &Spares) -> Result<Option<Round>> {
    let mut made = [const { None }; SPARES_PER_ROUND];
    for count in 0..SPARES_PER_ROUND {
        let spare = match spares.create() {
            // A card that is nearly full allows only a short round.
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
