//! Regions that are not addressed as the kernel would have them.

use anyhow::{Context, Result, ensure};
use qedr_client::sys::{IBV_ACCESS_ZERO_BASED, IBV_WC_SUCCESS};
use qedr_client::{FULL_ACCESS, Op, Remote, SendWr};

use super::lane::Lane;
use crate::selftest::end::{End, Role};

/// A write to an offset in the second page of a zero-based region.
pub fn zero_based(end: &End, role: Role) -> Result<()> {
    const OFFSET: usize = 4096 + 24;
    const MESSAGE: &[u8] = b"addressed by its offset";
    let lane = Lane::new(end, 0, 1)?;
    // Stock's region would not be zero-based.
    let is_zero_based = role == Role::Receiver && end.is_on_our_provider();
    let access = FULL_ACCESS | if is_zero_based { IBV_ACCESS_ZERO_BASED } else { 0 };
    let region = end.pd.register_with(2 * 4096, access, None).context("cannot register memory")?;
    let addr = if is_zero_based { OFFSET as u64 } else { region.remote(OFFSET).addr };
    let (addr, rkey) = end.peer.swap(Ok((addr, region.rkey())))?;
    if role == Role::Receiver {
        end.peer.meet()?;
        ensure!(region.read(OFFSET, MESSAGE.len()) == MESSAGE, "the write went elsewhere");
        return Ok(());
    }
    region.write(0, MESSAGE);
    let write = SendWr::new(0, Op::Write(Remote { addr, rkey }), [region.sge(0, MESSAGE.len())]);
    lane.qp.post_send(&[write])?;
    let done = end.next(&lane.cq, "a write")?;
    ensure!(done.status == IBV_WC_SUCCESS, "a write: {}", done.status_text());
    end.peer.meet()
}
