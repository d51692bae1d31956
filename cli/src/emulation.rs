//! The emulated NICs of one run: their flags, their addresses and what they counted.

mod log;

use std::fs;
use std::io::{self, Read};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use qedr_emu_api::config::{self, Config, Device, Faults, MAX_NICS, Quirks, ROCE_PORT};
use qedr_emu_api::{Counters, Stats, TALLY_SLOTS, sysfs};

use self::log::Log;
use crate::provider::Provider;
use crate::{counts, output};

#[derive(clap::Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Emulator")]
pub struct Options {
    /// The NIC's address, which is also GID 0; a comma-separated list for several [default: a free one]
    #[arg(long, value_name = "127.X.Y.Z", value_delimiter = ',', value_parser = loopback)]
    #[arg(requires = "emulate")]
    pub addr: Vec<Ipv4Addr>,

    /// How many NICs the command sees [default: one for each address]
    #[arg(long, value_name = "N", requires = "emulate")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_NICS as i64))]
    pub nics: Option<u8>,

    /// Write the NICs' packets to FILE, for Wireshark; - is standard output
    #[arg(long, value_name = "FILE", requires = "emulate")]
    pub pcap: Option<PathBuf>,

    /// Write the bytes of each WQE, doorbell, DPM burst and CQE to FILE, as lines of JSON; - is standard output
    #[arg(long, value_name = "FILE", requires = "emulate")]
    pub record: Option<PathBuf>,

    /// Print a decoded line for each WQE, doorbell, DPM burst and CQE
    #[arg(long, requires = "emulate")]
    pub trace: bool,

    #[command(flatten, next_help_heading = "Emulated device")]
    pub device: Device,

    #[command(flatten, next_help_heading = "Emulated device")]
    pub quirks: Quirks,

    #[command(flatten, next_help_heading = "Injected faults")]
    pub faults: Faults,
}

fn loopback(text: &str) -> Result<Ipv4Addr, &'static str> {
    let hosts = Ipv4Addr::new(127, 0, 0, 1)..=Ipv4Addr::new(127, 255, 255, 254);
    let address = text.trim().parse().ok().filter(|address| hosts.contains(address));
    address.ok_or("expected a loopback address, such as 127.0.0.2")
}

pub struct Emulation {
    directory: PathBuf,
    claims: Vec<Claim>,
    logs: Vec<Log>,
}

impl Emulation {
    pub fn prepare(directory: &Path, provider: Provider, options: &Options) -> Result<Self> {
        if !cfg!(target_arch = "x86_64") {
            bail!("the emulator runs on x86-64 only");
        }
        let claims = claim_addresses(options)?;
        let config = Config {
            addresses: claims.iter().map(|claim| claim.address).collect(),
            stock: provider == Provider::Stock,
            record: options.record.is_some(),
            pcap: options.pcap.is_some(),
            trace: options.trace,
            device: options.device.clone(),
            faults: options.faults.clone(),
        };
        fs::write(directory.join(config::CONFIG_FILE), serde_json::to_vec(&config)?)?;
        fs::write(directory.join(config::QUIRKS_FILE), serde_json::to_vec(&options.quirks)?)?;
        sysfs::write(directory, &config)?;
        list_devices(directory, claims.len())?;
        fs::create_dir(directory.join(config::TALLY_DIRECTORY))?;
        fs::create_dir(directory.join(config::SERVED_DIRECTORY))?;
        (0..claims.len()).try_for_each(|nic| fs::write(leaks_file(directory, nic), ""))?;
        let mut logs = Vec::new();
        if let Some(path) = &options.record {
            let link = directory.join(config::RECORD_LINK);
            logs.push(Log::new(path, output::create(path)?, &[], &link)?);
        }
        if let Some(path) = &options.pcap {
            let link = directory.join(config::PCAP_LINK);
            logs.push(Log::new(
                path,
                output::create_binary(path)?,
                &qedr_vm::pcap_header(),
                &link,
            )?);
        }
        Ok(Self { directory: directory.into(), claims, logs })
    }

    /// The files and directories that each process with a NIC must be able to write.
    pub fn written_paths(&self) -> impl Iterator<Item = PathBuf> {
        let directories = [config::TALLY_DIRECTORY, config::SERVED_DIRECTORY];
        let leaks = (0..self.claims.len()).map(|nic| leaks_file(&self.directory, nic));
        let spools = self.logs.iter().map(|log| log.spool.clone());
        directories.map(|name| self.directory.join(name)).into_iter().chain(leaks).chain(spools)
    }

    /// The NICs keep their addresses for as long as these are open.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.claims.iter().map(|claim| claim.socket.as_raw_fd())
    }

    /// Completes the logs, and gives the sums over every process so far.
    pub fn finish(&self) -> Result<Stats> {
        self.logs.iter().try_for_each(Log::add_spooled)?;
        let mut sums = [0; TALLY_SLOTS];
        for entry in fs::read_dir(self.directory.join(config::TALLY_DIRECTORY))? {
            let mut tally = Vec::new();
            let file = counts::file::open_untrusted(&entry?.path())?;
            file.take(size_of_val(&sums) as u64).read_to_end(&mut tally)?;
            for (sum, count) in sums.iter_mut().zip(tally.as_chunks().0) {
                *sum = u64::from_ne_bytes(*count).saturating_add(*sum);
            }
        }
        let provider = self.directory.join(config::PROVIDER_LINK).canonicalize().ok();
        let provider = provider.map(|path| path.to_string_lossy().into_owned());
        Ok(Stats { provider, counters: Counters::from_tally(&sums) })
    }
}

fn leaks_file(directory: &Path, nic: usize) -> PathBuf {
    directory.join(format!("{}{nic}", config::LEAKS_FILE))
}

/// What a program finds when it lists `/dev/infiniband`.
fn list_devices(directory: &Path, nics: usize) -> io::Result<()> {
    let devices = directory.join("dev/infiniband");
    fs::create_dir_all(&devices)?;
    let mut names = (0..nics).map(|nic| format!("uverbs{nic}")).chain(["rdma_cm".into()]);
    names.try_for_each(|name| symlink("/dev/null", devices.join(name)))
}

/// An address that no other run can take while this exists.
struct Claim {
    address: Ipv4Addr,
    socket: UnixDatagram,
}

impl Claim {
    fn new(address: Ipv4Addr) -> io::Result<Self> {
        let name = SocketAddr::from_abstract_name(config::claim_name(address))?;
        let socket = UnixDatagram::bind_addr(&name)?;
        UdpSocket::bind((address, ROCE_PORT))?;
        Ok(Self { address, socket })
    }
}

fn claim_addresses(options: &Options) -> Result<Vec<Claim>> {
    let count = options.nics.map_or(options.addr.len().max(1), usize::from);
    let most = count.min(MAX_NICS.into());
    if options.addr.len() > most {
        bail!("--addr names {} addresses, for at most {most} NICs", options.addr.len());
    }
    let mut claims = Vec::new();
    for &address in &options.addr {
        claims.push(Claim::new(address).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow::anyhow!("{address} is in use; give another --addr, or none for a free one")
            }
            _ => anyhow::anyhow!("cannot use {address}: {error}"),
        })?);
    }
    // Clear of 127.0.x.x, which people pick by hand, and different for runs that follow each other.
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let free =
        (1..=254).filter_map(|host| Claim::new(Ipv4Addr::new(127, 128 | high, low, host)).ok());
    claims.extend(free.take(count - claims.len()));
    if claims.len() < count {
        bail!("no loopback address has UDP port {ROCE_PORT} free");
    }
    Ok(claims)
}
