//! QP numbers, which Linux's driver loses or gives out twice unless the provider prevents it.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use qedr_client::sys::*;
use qedr_client::{Context, Link, QpConfig};
use serde::{Deserialize, Serialize};

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role};

/// How often to try what another process, by creating a QP, can spoil.
const TRIES: u32 = 10;

/// What the kernel's RESET does with a QP's number.
#[derive(Clone, Copy, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum QpNumbers {
    #[strum(to_string = "frees a QP's number at RESET, as Linux's qed does")]
    FreedAtReset,
    #[strum(to_string = "keeps a QP's number until it is destroyed, as Marvell's qed does")]
    Kept,
}

impl QpNumbers {
    /// Needs the stock provider, as ours hides the difference. It loses no number on either kernel.
    pub fn find(device: &str) -> Result<Self> {
        let context = Context::open(device)?;
        let (pd, config) = (context.alloc_pd()?, lane::rc_config(&context.create_cq(1)?, 1));
        let in_init = || {
            let qp = pd.create_qp(&config)?;
            qp.to_init(&Link::default()).map(|()| qp)
        };
        for _ in 0..TRIES {
            let first = in_init()?;
            // Stock takes RESET only from ERR.
            first.move_to(IBV_QPS_ERR).and_then(|()| first.move_to(IBV_QPS_RESET))?;
            if in_init()?.number() == first.number() {
                return Ok(Self::FreedAtReset);
            }
        }
        Ok(Self::Kept)
    }
}

/// Creates and destroys QPs of each kind until a number comes round again.
pub fn given_back(end: &End) -> Result<()> {
    let cq = end.create_cq(1)?;
    let try_kind = |kind, name| {
        let mut seen = BTreeSet::new();
        for pause in (0..TRIES).map(|tries| Duration::from_millis(1 << tries)) {
            let config = QpConfig { kind, ..lane::rc_config(&cq, 1) };
            let qp = match end.is_on_our_provider() {
                true => end.pd.create_qp(&config).context("cannot create a QP"),
                false => end.create_qp(&config),
            };
            if !seen.insert(qp?.number()) {
                return Ok(());
            }
            // An XRC sender's is free only once the firmware has let go of it.
            thread::sleep(pause);
        }
        bail!("{TRIES} {name} were destroyed, and none of their numbers was given out again")
    };
    // In turn, as the two ends may be one port. Another vendor's numbers are not under test.
    end.both_ways(|role| {
        let has_turn = role == Role::Sender && end.provider.is_some();
        let mut result = if has_turn { try_kind(IBV_QPT_RC, "RC QPs") } else { Ok(()) };
        // Stock would lose each sender's number.
        if has_turn && end.is_on_our_provider() && end.ours.has_xrc {
            result = result.and_then(|()| try_kind(IBV_QPT_XRC_SEND, "XRC senders"));
        }
        end.peer.agree(result)
    })
}

/// Resets a connected QP that has receives posted, creates others before and after its move to
/// INIT, and has them all carry messages.
pub fn reuse(end: &End, role: Role) -> Result<()> {
    const EACH: usize = 3;
    let cq = end.create_cq(4 * EACH)?;
    let lane_at = |index| Lane::on(end, &end.pd, &cq, index, EACH);
    let mut reused = lane_at(0)?;
    end.rounds(EACH, |serials| {
        // Stock would go on with a number that the next QP of any process gets too, and another
        // vendor's RESET is not under test. There the QP is replaced.
        let is_reset = end.is_on_our_provider();
        if is_reset {
            reused.post_receives(0..EACH)?;
            reused.qp.move_to(IBV_QPS_RESET).context("cannot reset a QP")?;
        }
        let before = lane_at(1)?;
        let qp =
            if is_reset { reused.qp.clone() } else { end.create_qp(&lane::rc_config(&cq, EACH))? };
        reused = Lane::around(end, qp, &cq, 0, EACH)?;
        let after = lane_at(2)?;
        let lanes = [&reused, &before, &after];
        let numbers = BTreeSet::from_iter(lanes.map(|lane| lane.qp.number()));
        ensure!(numbers.len() == lanes.len(), "two QPs have one number");
        lanes.into_iter().try_for_each(|lane| {
            if role == Role::Sender {
                end.peer.meet()?;
                return lane.send_in_turn(end, serials.clone());
            }
            lane.post_receives(serials.clone())?;
            end.peer.meet()?;
            lane.expect(end, role, serials.clone())
        })
    })
}
