//! Choosing the two ports, and the GIDs to try between them.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::nic::{self, Gid, GidKind, Nic, Protocol};
use crate::provider::Provider;
use crate::settings;

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    #[serde(flatten)]
    pub nic: Nic,
    /// The second port may be another vendor's, which is only a peer.
    pub fastlinq: bool,
    pub emulated: bool,
    /// Whether the user's `QEDR_RS_DPM` rules out bursts.
    pub dpm_off: bool,
}

/// The kinds of burst that our provider uses on a link.
#[derive(Clone, Copy)]
pub struct Bursts {
    pub edpm: bool,
    pub ldpm: bool,
}

impl Bursts {
    pub fn between(ports: [&Port; 2], is_loopback: bool) -> Self {
        let all_have = |kind: fn(&Nic) -> Option<bool>| {
            let mut under_test = ports.into_iter().filter(|port| port.fastlinq);
            under_test.all(|port| kind(&port.nic) == Some(true) && !port.dpm_off)
        };
        Self { edpm: !is_loopback && all_have(|nic| nic.edpm), ldpm: all_have(|nic| nic.ldpm) }
    }
}

/// One or two of this host's ports. Runs in a helper, on our provider.
pub fn choose(names: &[String]) -> Result<Vec<Port>> {
    let mut all = nic::survey();
    let mut chosen = Vec::new();
    for name in names {
        // UCX and MPI write a device with its port, of which these cards have one.
        let name = name.strip_suffix(":1").unwrap_or(name);
        let exact = all.iter().find(|nic| nic.name == name);
        if let Some(nic) = exact.or(all.iter().find(|nic| nic.name.eq_ignore_ascii_case(name))) {
            chosen.push((nic.clone(), true));
        } else if let Some(nic) = nic::of_another_vendor(name).filter(|_| !chosen.is_empty()) {
            chosen.push((nic, false));
        } else {
            let names: Vec<_> = all.iter().map(|nic| nic.name.as_str()).collect();
            bail!("{name} is not among the FastLinQ devices: {}", names.join(", "));
        }
    }
    if chosen.is_empty() {
        let is_ready = |nic: &Nic| nic.port_active == Some(true) && nic.protocol == Protocol::Roce;
        let ready = all.iter().filter(|nic| is_ready(nic)).count();
        all.sort_by_key(|nic| !is_ready(nic));
        chosen.extend(all.into_iter().take(ready.clamp(1, 2)).map(|nic| (nic, true)));
    }
    ensure!(!chosen.is_empty(), "there is no FastLinQ device");
    chosen.into_iter().map(|(nic, fastlinq)| Port::new(nic, fastlinq)).collect()
}

impl Port {
    fn new(nic: Nic, fastlinq: bool) -> Result<Self> {
        let name = &nic.name;
        if fastlinq {
            nic.ensure_served_by(Provider::Ours)?;
        } else if let Some(error) = &nic.error {
            bail!("cannot use {name}: {error}");
        }
        ensure!(nic.port_active == Some(true), "{name}'s port is down");
        ensure!(
            nic.protocol == Protocol::Roce,
            "{name} is iWARP, and this test needs RoCE; try `qedr-rs run -- rping -V ...`"
        );
        let (emulated, dpm_off) = (nic::is_emulated(), settings::is_dpm_off());
        Ok(Self { nic, fastlinq, emulated, dpm_off })
    }

    /// Whether the user's `QEDR_RS_DOORBELLS` rules out the shortcuts.
    pub fn has_stock_doorbells(&self) -> bool {
        self.nic.shortcuts.is_some_and(|shortcuts| !shortcuts.on)
    }

    /// Leaves one GID to choose from. Another vendor numbers its own way, so its port keeps all.
    pub fn keep_gid(&mut self, index: u8) -> Result<()> {
        if !self.fastlinq {
            return Ok(());
        }
        self.nic.gids.retain(|gid| gid.index == index);
        ensure!(!self.nic.gids.is_empty(), "{} has no GID at index {index}", self.nic.name);
        Ok(())
    }

    fn gid(&self, kind: GidKind) -> Option<Gid> {
        self.nic.gids.iter().copied().find(|gid| gid.kind == kind)
    }
}

/// A pair of GIDs for each kind that both ports have, the likeliest to work first.
///
/// By default Linux answers no ARP request from one of its own addresses, so a port seldom finds the
/// other's MAC by IPv4. A link-local address is local only on its own interface.
pub fn gids_to_try(ports: &[Port; 2], share_a_kernel: bool) -> Result<Vec<[Gid; 2]>> {
    use GidKind::*;
    let [first, second] = ports;
    let kinds = match share_a_kernel && first.nic.name != second.nic.name {
        true => [LinkLocal, RoceV1, Ipv4, Ipv6],
        false => [Ipv4, Ipv6, LinkLocal, RoceV1],
    };
    let pairs = kinds.into_iter().filter_map(|kind| Some([first.gid(kind)?, second.gid(kind)?]));
    Some(pairs.collect::<Vec<_>>()).filter(|pairs| !pairs.is_empty()).with_context(|| {
        format!(
            "{} and {} have no kind of GID in common; give their interfaces IP addresses",
            first.nic.name, second.nic.name
        )
    })
}
