//! One round of the self-test, at one end of the link. Both ends run the same steps.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context as _, Result, bail, ensure};
use qedr_client::{Context, Cq, Link, Pd, Qp, QpConfig, Region};
use serde::{Deserialize, Serialize};

use super::checks::{self, Cell, Doorbell};
use super::latency::{self, Latency};
use super::peer::Peer;
use crate::nic::{self, Nic, Protocol};
use crate::provider::Provider;

/// Which ends are in this process.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ends {
    Both,
    First,
    Second,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub provider: Provider,
    pub ends: Ends,
    pub devices: Vec<String>,
    pub gid_index: Option<u8>,
    pub doorbells: Vec<Doorbell>,
    pub times: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Round {
    pub ends: [Introduction; 2],
    pub cells: Vec<Cell>,
    pub latencies: Vec<Latency>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Introduction {
    version: String,
    pub nic: Nic,
    pub gid: [u8; 16],
    mtu: u32,
    pub is_emulated: bool,
}

pub struct End<'a> {
    pub provider: Provider,
    pub is_first: bool,
    pub ours: Introduction,
    pub theirs: Introduction,
    pub peer: &'a Peer,
    pub pd: Pd,
    pub memory: Region,
}

pub struct Connection {
    pub qp: Qp,
    pub cq: Cq,
}

pub fn work(job: Job) -> Result<Round> {
    let nics = choose_nics(&job);
    if job.ends != Ends::Both {
        let peer = Peer::new(io::stdin().as_fd().try_clone_to_owned()?)?;
        return take_part(&job, &peer.agree(nics)?[0], job.ends == Ends::First, peer);
    }
    let nics = nics?;
    let (near, far) = UnixStream::pair()?;
    thread::scope(|scope| {
        scope.spawn(|| take_part(&job, &nics[nics.len() - 1], false, Peer::new(far)?));
        take_part(&job, &nics[0], true, Peer::new(near)?)
    })
}

/// One or two.
fn choose_nics(job: &Job) -> Result<Vec<Nic>> {
    let mut all = nic::survey();
    let mut chosen = Vec::new();
    for name in &job.devices {
        let Some(nic) = all.iter().find(|nic| nic.name == *name) else {
            let names: Vec<_> = all.iter().map(|nic| nic.name.as_str()).collect();
            bail!("{name} is not among the FastLinQ devices: {}", names.join(", "));
        };
        chosen.push(nic.clone());
    }
    if chosen.is_empty() {
        let up = all.iter().filter(|nic| nic.port_active == Some(true)).count();
        all.sort_by_key(|nic| nic.port_active != Some(true));
        chosen.extend(all.into_iter().take(up.clamp(1, 2)));
    }
    ensure!(!chosen.is_empty(), "there is no FastLinQ device");
    for nic in &mut chosen {
        nic.ensure_served_by(job.provider)?;
        ensure!(nic.port_active == Some(true), "{}'s port is down", nic.name);
        ensure!(
            nic.protocol == Protocol::Roce,
            "{} is iWARP, and this test needs RoCE; try `qedr-rs run -- rping -V ...`",
            nic.name
        );
        nic.gid_index = job.gid_index.or(nic.gid_index);
    }
    Ok(chosen)
}

fn take_part(job: &Job, nic: &Nic, is_first: bool, peer: Peer) -> Result<Round> {
    let (ours, pd, memory) = peer.agree(open(nic).with_context(|| nic.name.clone()))?;
    let theirs: Introduction = peer.swap(Ok(&ours))?;
    ensure!(theirs.version == ours.version, "the other host has qedr-rs {}", theirs.version);
    let end = End { provider: job.provider, is_first, ours, theirs, peer: &peer, pd, memory };
    // Of two ends in one process, one speaks.
    let progress = |step: &str| {
        if is_first || job.ends != Ends::Both {
            eprintln!("Testing {}: {step}", job.provider);
        }
    };

    let mut cells = Vec::new();
    for &doorbell in &job.doorbells {
        progress(&format!("every opcode by {doorbell}"));
        cells.extend(checks::check(&end, doorbell)?);
    }
    let mut latencies = Vec::new();
    if job.times && cells.iter().all(|cell| cell.failure().is_none()) {
        progress("latency");
        latencies = latency::measure(&end)?;
    }
    Ok(Round { ends: [end.ours, end.theirs], cells, latencies })
}

fn open(nic: &Nic) -> Result<(Introduction, Pd, Region)> {
    let context = Context::open(&nic.name)?;
    let index = nic.gid_index.context("it has no RoCE v2 GID; give its interface an IP address")?;
    let gid = context.gid(index).ok().filter(|gid| *gid != [0; 16]);
    let introduction = Introduction {
        version: env!("CARGO_PKG_VERSION").into(),
        nic: nic.clone(),
        gid: gid.with_context(|| format!("it has no GID at index {index}"))?,
        mtu: context.query_port()?.active_mtu,
        is_emulated: qedr_emu_api::is_emulated(),
    };
    let pd = context.alloc_pd()?;
    let memory = pd.register(checks::MEMORY_BYTES).context("cannot register memory")?;
    Ok((introduction, pd, memory))
}

impl End<'_> {
    /// Whether both NICs have something.
    pub fn both(&self, has: impl Fn(&Nic) -> Option<bool>) -> bool {
        has(&self.ours.nic) == Some(true) && has(&self.theirs.nic) == Some(true)
    }

    pub fn is_loopback(&self) -> bool {
        self.ours.gid == self.theirs.gid
    }

    pub fn connect(&self) -> Result<Connection> {
        let link = Link {
            gid_index: self.ours.nic.gid_index.unwrap_or_default(),
            mtu: self.ours.mtu.min(self.theirs.mtu),
            ..Link::default()
        };
        let create = || {
            let cq = self.pd.context().create_cq(16).context("cannot create a CQ")?;
            let config =
                QpConfig { send_depth: 8, recv_depth: 8, inline: 256, ..QpConfig::rc(&cq) };
            Ok(Connection { qp: self.pd.create_qp(&config).context("cannot create a QP")?, cq })
        };
        let connection = self.peer.agree(create())?;
        let theirs = self.peer.swap(connection.qp.endpoint(&link).map_err(Into::into))?;
        self.peer.agree(connection.qp.connect(&theirs, &link).context("cannot connect the QP"))?;
        Ok(connection)
    }
}
