//! What exists only because of a fault in the kernel's drivers, `qedr` and `qed`. If Linux were
//! mended, this folder would go, and each call into it would become one command. So would
//! `hide_flush` and `show_flush`, which must lie in `queue/teardown.rs` to reach into a CQ.
//! `docs/kernel.md` says how to mend each fault.
//!
//! | Module | The fault |
//! |---|---|
//! | [`hidden_state`] | A QP in RESET loses its number, and one that is not connected is not flushed |
//! | [`xrc_target`] | The same, for a QP that several processes share |
//! | [`number`], `probe`, `spare` | RESET frees a number that the QP goes on using |
//! | `query` | `ibv_query_qp` gives wrong answers, or none |
//! | [`iwarp`] | RESET does nothing on iWARP |
//! | [`gids`] | EDPM stalls when a QP's peer is on its own port |

pub mod gids;
pub mod hidden_state;
pub mod iwarp;
pub mod number;
mod probe;
mod query;
mod spare;
pub mod xrc_target;
