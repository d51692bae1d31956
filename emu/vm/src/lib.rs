//! The NIC model's second host: two FastLinQ functions of a QEMU guest, and a switch.
//!
//! The guest's stores come by QEMU's multi-process protocol, DMA is its shared RAM, and interrupts
//! are an ivshmem device's. The switch joins the two functions and a third port, and nothing else.

mod board;
mod bus;
mod card;
mod dma;
mod firmware;
mod interrupter;
mod mad;
mod proxy;
mod ram;
mod settings;
mod switch;
mod watch;

use std::net::Ipv4Addr;

pub use board::{Board, Hardware, Report};
pub use qedr_nic::log::{Log, Logs, pcap_header};
pub use settings::Settings;

/// The FastLinQ functions, which have the first ports.
pub const NICS: usize = 2;
/// The address of each port of the switch. The last is for Soft-RoCE.
pub const ADDRESSES: [Ipv4Addr; NICS + 1] =
    [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(192, 0, 2, 3)];
/// Room for RoCE's largest packet.
pub const MTU: usize = 4200;
