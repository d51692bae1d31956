//! Several threads that burst at once, each on a QP of its own.

use std::sync::{Barrier, Mutex};
use std::thread;

use anyhow::{Context, Result};
use qedr_client::Pd;

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role};

/// As many windows as the provider uses.
const MOST_THREADS: usize = 16;
const EACH: usize = 12;

/// One thread for each window of the end that has more.
fn threads(end: &End) -> usize {
    let windows = end.ports().map(|port| port.nic.dpm_windows.unwrap_or(0));
    usize::from(windows[0].max(windows[1])).clamp(2, MOST_THREADS)
}

pub fn in_windows(end: &End, role: Role) -> Result<()> {
    burst_at_once(end, role, threads(end), || Ok(end.pd.clone()))
}

/// To be run with one window.
pub fn in_one_window(end: &End, role: Role) -> Result<()> {
    burst_at_once(end, role, 4, || Ok(end.pd.clone()))
}

/// Domains reserve the windows that threads leave alone. Stock has none, and uses plain threads.
#[allow(unsafe_code)]
pub fn in_domains(end: &End, role: Role) -> Result<()> {
    burst_at_once(end, role, threads(end), || {
        if role == Role::Receiver || !end.is_on_our_provider() {
            return Ok(end.pd.clone());
        }
        let domain = end.pd.context().alloc_thread_domain();
        let domain = domain.context("cannot create a thread domain")?;
        // SAFETY: the domain gets one QP, which `burst_at_once` gives to one thread in each round.
        unsafe { end.pd.parent_domain(Some(&domain)) }.context("cannot create a parent domain")
    })
}

fn burst_at_once(end: &End, role: Role, threads: usize, pd: impl Fn() -> Result<Pd>) -> Result<()> {
    let connect = |index| Lane::on(end, &pd()?, &end.create_cq(EACH)?, index, EACH);
    let lanes = (0..threads).map(connect).collect::<Result<Vec<_>>>()?;
    // Stock's threads would mix their bursts in window 0, which says nothing about the link.
    let turns = (!end.is_on_our_provider()).then(|| Mutex::new(()));
    let start = Barrier::new(threads);
    let burst = |lane: &Lane, serial| {
        let (send, turn) = (lane.send(serial), turns.as_ref().map(Mutex::lock));
        lane.qp.post_send(&[send])?;
        drop(turn);
        lane.expect(end, role, serial..serial + 1)
    };
    lane::stream(end, role, &lanes, EACH, |serials| {
        let work = |lane| {
            start.wait();
            serials.clone().try_for_each(|serial| burst(lane, serial))
        };
        thread::scope(|scope| {
            let threads: Vec<_> = lanes.iter().map(|lane| scope.spawn(|| work(lane))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    })
}
