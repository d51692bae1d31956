//! A PCI function behind QEMU's `x-pci-proxy-dev`, which passes on each access and waits.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use qedr_emu_api::config::{PCI_DEVICE, PCI_VENDOR};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

// The commands of QEMU's include/hw/remote/mpqemu-link.h.
const SYNC_SYSMEM: u32 = 0;
const RETURN: u64 = 1;
const CONFIG_WRITE: u32 = 2;
const CONFIG_READ: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const SET_IRQFD: u32 = 6;
const MOST_DATA: usize = 256;

const FIRST_BAR: usize = 0x10;
const MAILBOX_BAR: usize = 0;
const DOORBELL_BAR: usize = 2;
pub const DOORBELL_BYTES: u32 = 64 << 20;
const BAR_BYTES: [u32; 6] = [4096, 0, DOORBELL_BYTES, 0, 0, 0];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    command: u32,
    _padding: u32,
    length: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct ConfigAccess {
    offset: u32,
    value: [u8; 4],
    length: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct BarAccess {
    address: u64,
    value: [u8; 8],
    length: u32,
}

/// What the guest did to a BAR.
pub enum Access<'a> {
    Command { mailbox: u64 },
    DoorbellStore { offset: u32, bytes: &'a [u8] },
    DoorbellLoad { offset: u32 },
}

pub struct Function {
    socket: UnixStream,
    config: [u8; 256],
}

impl Function {
    /// Also gives QEMU's socket.
    pub fn new(has_atomics: bool) -> io::Result<(Self, UnixStream)> {
        const EXPRESS: usize = 0x40;
        let mut config = [0; 256];
        config[..4].copy_from_slice(&(PCI_DEVICE << 16 | PCI_VENDOR).to_le_bytes());
        // qedr offers atomics without a root port only to an endpoint inside the root complex.
        for (offset, byte) in [
            (0x06, 0x10),                                 // It has capabilities.
            (0x0b, 0x02),                                 // An Ethernet controller.
            (0x34, EXPRESS as u8),                        // The first capability
            (EXPRESS, 0x10),                              // is PCI Express,
            (EXPRESS + 0x02, 0x92),                       // version 2, of an integrated endpoint,
            (EXPRESS + 0x28, u8::from(has_atomics) << 6), // which may request atomics.
        ] {
            config[offset] = byte;
        }
        let (socket, theirs) = UnixStream::pair()?;
        Ok((Self { socket, config }, theirs))
    }

    /// Takes one message. The guest goes on only when `perform` has returned.
    pub fn serve(&mut self, perform: impl FnOnce(Access)) -> io::Result<()> {
        let (mut header, mut data) = (Header::new_zeroed(), [0; MOST_DATA]);
        // A plain read closes the descriptors that come with a message. We have our own.
        self.socket.read_exact(header.as_mut_bytes())?;
        let room = data.get_mut(..header.length as usize).ok_or(io::ErrorKind::InvalidData)?;
        self.socket.read_exact(room)?;
        let mut answer = [0; 8];
        match header.command {
            SYNC_SYSMEM | SET_IRQFD => return Ok(()),
            CONFIG_WRITE => self.configure(&start_of(&data)),
            CONFIG_READ => {
                let ConfigAccess { offset, length, .. } = start_of(&data);
                let bytes = self.config.iter().skip(offset as usize).take(length as usize);
                answer.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
            }
            BAR_WRITE | BAR_READ => {
                let access = start_of(&data);
                if let Some(access) = self.decode(&access, header.command == BAR_WRITE) {
                    perform(access);
                }
            }
            _ => {}
        }
        self.socket.write_all([RETURN.to_le_bytes(), 8_u64.to_le_bytes(), answer].as_flattened())
    }

    fn configure(&mut self, access: &ConfigAccess) {
        const COMMAND: usize = 4;
        let bytes = access.value.into_iter().take(access.length as usize);
        for (offset, byte) in (access.offset as usize..).zip(bytes) {
            let bar = offset.checked_sub(FIRST_BAR).and_then(|place| BAR_BYTES.get(place / 4));
            match bar {
                Some(size) => {
                    self.config[offset] = byte & size.wrapping_neg().to_le_bytes()[offset % 4]
                }
                None if offset & !1 == COMMAND => self.config[offset] = byte,
                None => {}
            }
        }
    }

    fn decode<'a>(&self, access: &'a BarAccess, is_store: bool) -> Option<Access<'a>> {
        let within = |bar: usize| {
            let start = u32::from_le_bytes(self.config[FIRST_BAR..].as_chunks().0[bar]);
            let offset = access.address.checked_sub(start.into())?;
            (offset < BAR_BYTES[bar].into()).then_some(offset as u32)
        };
        Some(match (within(DOORBELL_BAR), is_store) {
            (Some(offset), true) => {
                Access::DoorbellStore { offset, bytes: access.value.get(..access.length as usize)? }
            }
            (Some(offset), false) => Access::DoorbellLoad { offset },
            (None, _) => {
                within(MAILBOX_BAR).filter(|_| is_store)?;
                Access::Command { mailbox: u64::from_le_bytes(access.value) }
            }
        })
    }
}

fn start_of<T: FromBytes>(data: &[u8; MOST_DATA]) -> T {
    const { assert!(size_of::<T>() <= MOST_DATA) };
    T::read_from_prefix(data).map_or_else(|_| unreachable!(), |(value, _)| value)
}

impl AsFd for Function {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
