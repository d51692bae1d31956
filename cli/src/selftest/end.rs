//! One end of the link during a check. Both ends run the same steps.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use qedr_client::sys::{IBV_DEVICE_XRC, IBV_EVENT_CQ_ERR};
use qedr_client::{Channel, Completion, Context, Cq, Link, Pd, Qp, QpConfig};
use serde::{Deserialize, Serialize};

use super::peer::Peer;
use super::ports::{Bursts, Port};
use crate::provider::Provider;

/// Depth beyond the most completions that a check can leave unpolled, so that only the check of a
/// full CQ comes near an overflow, however the threads are scheduled. It covers the 192 entries that
/// `--quirk eager-cq-overflow` withholds, and the polls that the NIC has not heard of.
pub const SPARE_CQES: usize = 256;
/// How long a check repeats itself on hardware, in each direction, to give races a chance.
const ROUNDS_LAST: Duration = Duration::from_millis(250);
const LEAST_ROUNDS: usize = 2;

/// What the two ends tell each other first.
#[derive(Clone, Serialize, Deserialize)]
pub struct Introduction {
    pub port: Port,
    gid: [u8; 16],
    mtu: u32,
    pub has_xrc: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

pub struct End<'a> {
    /// `None` on another vendor's device.
    pub provider: Option<Provider>,
    pub is_first: bool,
    pub ours: Introduction,
    pub theirs: Introduction,
    pub peer: &'a Peer,
    pub pd: Pd,
    /// How long to wait for a completion or an event.
    pub patience: Duration,
    pub link: Link,
    /// Locked while asking, because a second reader of the events could block.
    has_overflowed: Mutex<bool>,
}

impl<'a> End<'a> {
    pub fn open(
        (port, gid_index): &(Port, u8),
        provider: Provider,
        is_first: bool,
        patience: Duration,
        link: Link,
        peer: &'a Peer,
    ) -> Result<Self> {
        let provider = port.fastlinq.then_some(provider);
        let open = || {
            let context = Context::open(&port.nic.name)?;
            let library = context.provider()?;
            if let Some(wanted) = provider.filter(|&wanted| wanted != Provider::of(&library)) {
                bail!("{} serves it, not {wanted}", library.display());
            }
            let mut port = port.clone();
            port.nic.provider = Some(library);
            let introduction = Introduction {
                port,
                gid: context.gid(*gid_index)?,
                mtu: context.query_port()?.active_mtu,
                has_xrc: context.query_device()?.device_cap_flags & IBV_DEVICE_XRC != 0,
            };
            Ok((introduction, context.alloc_pd()?))
        };
        let (ours, pd) =
            peer.agree(open().with_context(|| format!("cannot use {}", port.nic.name)))?;
        let theirs: Introduction = peer.swap(Ok(&ours))?;
        let link = Link { gid_index: *gid_index, mtu: ours.mtu.min(theirs.mtu), ..link };
        let has_overflowed = Mutex::new(false);
        Ok(Self { provider, is_first, ours, theirs, peer, pd, patience, link, has_overflowed })
    }

    pub fn is_on_our_provider(&self) -> bool {
        self.provider == Some(Provider::Ours)
    }

    pub fn ports(&self) -> [&Port; 2] {
        [&self.ours.port, &self.theirs.port]
    }

    pub fn is_loopback(&self) -> bool {
        self.ours.gid == self.theirs.gid
    }

    pub fn bursts(&self) -> Bursts {
        Bursts::between(self.ports(), self.is_loopback())
    }

    /// A CQ for at most `waiting` completions, with room to spare.
    pub fn create_cq(&self, waiting: usize) -> Result<Cq> {
        self.pd.context().create_cq((waiting + SPARE_CQES) as u32).context("cannot create a CQ")
    }

    /// With no more room than `depth`.
    pub fn create_cq_with_channel(&self, depth: usize) -> Result<(Channel, Cq)> {
        let context = self.pd.context();
        let channel = context.create_channel().context("cannot create a completion channel")?;
        let cq =
            context.create_cq_on(depth as u32, Some(&channel)).context("cannot create a CQ")?;
        Ok((channel, cq))
    }

    pub fn create_qp(&self, config: &QpConfig) -> Result<Qp> {
        self.in_init(self.pd.create_qp(config))
    }

    /// Moves a new QP to INIT at once. On stock, a check that failed or was killed would otherwise
    /// cost the card its number.
    pub fn in_init(&self, created: io::Result<Qp>) -> Result<Qp> {
        created.and_then(|qp| qp.to_init(&self.link).map(|()| qp)).context("cannot create a QP")
    }

    /// Connects `qp` to the one that the other end passes.
    pub fn connect(&self, qp: &Qp) -> Result<()> {
        let theirs = self.peer.swap(qp.endpoint(&self.link).map_err(Into::into))?;
        self.peer.agree(qp.connect(&theirs, &self.link).context("cannot connect the QP"))
    }

    /// Runs `check` with the first end as the sender, and then with the second.
    pub fn both_ways(&self, check: impl Fn(Role) -> Result<()>) -> Result<()> {
        let role = |sends| if sends { Role::Sender } else { Role::Receiver };
        [self.is_first, !self.is_first].into_iter().try_for_each(|sends| check(role(sends)))
    }

    /// Calls `round` with the next `count` serial numbers until both ends have had enough.
    pub fn rounds(
        &self,
        count: usize,
        mut round: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (start, is_emulated) = (Instant::now(), self.ours.port.emulated);
        for done in 1.. {
            let wants_more = round((done - 1) * count..done * count)
                .map(|()| done < LEAST_ROUNDS || !is_emulated && start.elapsed() < ROUNDS_LAST);
            if self.peer.trade(wants_more)? != (true, true) {
                break;
            }
        }
        Ok(())
    }

    /// The next completion, polled alone. `awaited` is for the message if none comes.
    pub fn next(&self, cq: &Cq, awaited: &str) -> Result<Completion> {
        let start = Instant::now();
        loop {
            // Before the poll, so that a thread that was not scheduled gets a last look.
            let waited = start.elapsed();
            if let Some(done) = cq.poll(1)?.pop() {
                return Ok(done);
            }
            if waited < Duration::from_millis(1) {
                // An emulated NIC needs the processor too.
                thread::yield_now();
            } else {
                self.ensure_no_overflow()?;
                self.peer.ensure_working()?;
                ensure!(
                    waited < self.patience,
                    "{awaited} did not complete in {:?}",
                    self.patience
                );
                thread::sleep(waited.min(Duration::from_secs(1)) / 16);
            }
        }
    }

    pub fn ensure_no_overflow(&self) -> Result<()> {
        let mut has_overflowed = self.has_overflowed.lock().expect("a holder does not panic");
        while let Some(event) = self.pd.context().async_event(Duration::ZERO)? {
            *has_overflowed |= event.kind == IBV_EVENT_CQ_ERR;
        }
        ensure!(!*has_overflowed, "the NIC reports that a CQ overflowed");
        Ok(())
    }
}
