//! Meeting the other host.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::checks::Check;
use super::peer::Peer;
use crate::output;

const DEFAULT_PORT: u16 = 18516;
const ANSWER_TIME: Duration = Duration::from_secs(10);

pub fn listen(address: &str) -> Result<Peer> {
    let listener = TcpListener::bind(&resolve(address)?[..])
        .with_context(|| format!("cannot listen on {address}"))?;
    output::complain(format_args!(
        "Waiting for `qedr-rs selftest --connect` on {}",
        listener.local_addr()?
    ));
    over(listener.accept()?.0)
}

pub fn connect(host: &str) -> Result<Peer> {
    let mut attempts =
        resolve(host)?.into_iter().map(|to| TcpStream::connect_timeout(&to, ANSWER_TIME));
    let first = attempts.next().context("the host has no address")?;
    let stream = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error));
    over(stream.with_context(|| {
        format!("cannot reach {host}, where `qedr-rs selftest --listen` must run first")
    })?)
}

/// Gives the checks that either host asked for, and the longer patience.
pub fn agree_on(
    other_host: &Peer,
    checks: &[Check],
    patience: Duration,
) -> Result<(Vec<Check>, Duration)> {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let version: String = other_host.swap(Ok(VERSION))?;
    ensure!(version == VERSION, "the other host has qedr-rs {}", version.escape_debug());
    let (theirs, seconds): (Vec<Check>, u16) = other_host.swap(Ok((checks, patience.as_secs())))?;
    Ok(([checks, &theirs].concat(), patience.max(Duration::from_secs(seconds.into()))))
}

fn over(stream: TcpStream) -> Result<Peer> {
    stream.set_nodelay(true)?;
    let peer = Peer::new(stream)?;
    peer.wait_at_most(6 * ANSWER_TIME)?;
    Ok(peer)
}

fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let text = text.trim();
    // An IPv6 address may have its brackets without a port too.
    let with_default_port = |_| (text.trim_matches(['[', ']']), DEFAULT_PORT).to_socket_addrs();
    let addresses = text.to_socket_addrs().or_else(with_default_port);
    Ok(addresses.with_context(|| format!("cannot find {text}"))?.collect())
}
