//! The commands of `qed_standin.c`: what `qed` and the firmware do for `qedr`.
//!
//! A command is a list of words, which each handler names in the module's order.

mod objects;
mod qp;

use std::collections::BTreeMap;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Fault;
use qedr_emu_api::config::{KernelLimit, mac};
use qedr_hsi::DPM_WINDOW_STRIDE;
use qedr_nic::iwarp::QpAddress;
use qedr_nic::{Nic, QpTable, Unmapped, frame};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use self::objects::Object;
use crate::bus::{Bus, Slot};
use crate::card::{Notice, NotificationQueue};
use crate::proxy::DOORBELL_BYTES;
use crate::settings::Settings;
use crate::{ADDRESSES, NICS};

/// As many as fit in a page. The guest has one CPU, which would leave all but one untried.
const DEFAULT_WINDOWS: u16 = 4;

#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[cfg_attr(test, derive(strum::VariantNames), strum(serialize_all = "SCREAMING_SNAKE_CASE"))]
#[repr(u64)]
enum Command {
    Describe,
    Start,
    NextEvent,
    AddUser,
    RemoveUser,
    Map,
    AddRecord,
    AddDomain,
    AddCq,
    RemoveCq,
    AddQp,
    SetPath,
    ModifyQp,
    HasFailed,
    RemoveQp,
    AddKey,
    SetKey,
    ClearKey,
    RemoveKey,
    AddSrq,
    SetSrqLimit,
    RemoveSrq,
    ReceiveMad,
    AddFragment,
    SendMad,
}

type Arguments = [u64; 15];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Mailbox {
    process: u32,
    thread: u32,
    /// The result replaces it. Any further answer replaces the arguments.
    command: u64,
    arguments: Arguments,
}

pub struct Firmware {
    pub nics: [Nic; NICS],
    tables: [Tables; NICS],
    has_dpm: bool,
    windows: u16,
    unpaired: Option<QpAddress>,
}

struct Tables {
    qps: QpTable<qp::Qp>,
    /// The DMA windows that close with each object.
    windows: BTreeMap<Object, Vec<u64>>,
    /// What each of the guest's threads made last, and so what its recovery records are for.
    newest: BTreeMap<u32, Object>,
}

/// One command's view of one function.
struct Call<'a> {
    firmware: &'a mut Firmware,
    slot: Slot<'a>,
    process: u32,
    thread: u32,
}

impl Firmware {
    pub fn new(settings: &Settings) -> Self {
        let Settings { device, quirks, .. } = settings;
        Self {
            nics: std::array::from_fn(|nic| Nic::new(ADDRESSES[nic], device).with_quirks(quirks)),
            tables: std::array::from_fn(|_| {
                let mut qps = QpTable::new(device);
                qp::icids(device.iwarp).for_each(|icid| qps.supply(icid, false));
                Tables { qps, windows: BTreeMap::new(), newest: BTreeMap::new() }
            }),
            has_dpm: !device.has(KernelLimit::NoDpm),
            windows: device.dpm_windows.unwrap_or(DEFAULT_WINDOWS),
            unpaired: None,
        }
    }

    /// The size of a context's part of the doorbell BAR.
    pub fn page_bytes(&self) -> u32 {
        u32::from(self.windows.max(4)).next_power_of_two() * DPM_WINDOW_STRIDE as u32
    }

    /// Carries out the command in the mailbox at `address`, and leaves the answer there.
    pub fn obey(
        &mut self,
        bus: &mut Bus,
        nic: usize,
        address: u64,
    ) -> std::result::Result<(), Unmapped> {
        let mut mailbox = Mailbox::new_zeroed();
        bus.dma.read(address, mailbox.as_mut_bytes())?;
        let Mailbox { process, thread, command, arguments } = &mut mailbox;
        let slot = Slot { nic, bus };
        let mut call = Call { firmware: self, slot, process: *process, thread: *thread };
        let known = Command::from_repr(*command).ok_or(Errno::ENOSYS);
        let result = known.and_then(|command| call.perform(command, arguments));
        *command = result.unwrap_or_else(|errno| (errno as u64).wrapping_neg());
        bus.dma.write(address, mailbox.as_bytes())
    }
}

impl Call<'_> {
    fn nic(&mut self) -> &mut Nic {
        &mut self.firmware.nics[self.slot.nic]
    }

    fn tables(&mut self) -> &mut Tables {
        &mut self.firmware.tables[self.slot.nic]
    }

    fn perform(&mut self, command: Command, arguments: &mut Arguments) -> Result<u64> {
        use Command::*;
        let fault = match command {
            AddUser | AddDomain | AddCq | AddQp | AddKey | AddSrq => Some(Fault::FailedCommand),
            Map => Some(Fault::FailedMmap),
            _ => None,
        };
        self.slot.bus.watch.has_served |= command == AddUser && self.slot.bus.watch.has_started();
        if fault.is_some_and(|fault| self.slot.bus.watch.inject(fault)) {
            return Err(Errno::ENOMEM);
        }
        let [first, second, ..] = *arguments;
        match command {
            Describe => return Ok(self.describe(arguments)),
            Start => self.start(*arguments)?,
            NextEvent => {
                let [kind, details @ ..] = self.slot.card().next_notice();
                arguments[..2].copy_from_slice(&details);
                return Ok(kind);
            }
            AddUser => return self.add_user(),
            RemoveUser => self.nic().remove_page(first as usize),
            Map | AddDomain => {}
            AddRecord => self.add_record(first as u32, second),
            AddCq => return self.add_cq(*arguments),
            RemoveCq => return self.remove_cq(first as u16),
            AddQp => return self.add_qp(arguments),
            SetPath => self.set_path(*arguments)?,
            ModifyQp => self.modify_qp(*arguments)?,
            HasFailed => return self.has_failed(first),
            RemoveQp => self.remove_qp(first)?,
            AddKey => return self.add_key(),
            SetKey => self.set_key(*arguments),
            ClearKey => self.clear_key(first),
            RemoveKey => self.remove_key(first),
            AddSrq => return self.add_srq(*arguments),
            SetSrqLimit => self.nic().set_srq_limit(first as u16, second as u32),
            RemoveSrq => self.remove_srq(first as u16),
            ReceiveMad => self.slot.card().mad_buffers.push_back((first, second)),
            AddFragment => {
                let mut fragment = vec![0; usize::from(second as u16)];
                self.slot.bus.dma.read(first, &mut fragment).or(Err(Errno::EFAULT))?;
                self.slot.card().mad.extend(fragment);
            }
            SendMad => {
                let mut frame = std::mem::take(&mut self.slot.card().mad);
                frame::finish(&mut frame);
                self.slot.send_frame(frame);
                self.slot.notify(Notice::MadSent { cookie: first });
            }
        }
        Ok(0)
    }

    fn describe(&self, answer: &mut Arguments) -> u64 {
        let mac =
            mac(ADDRESSES[self.slot.nic]).iter().fold(0, |all, byte| all << 8 | u64::from(*byte));
        let Firmware { has_dpm, windows, .. } = *self.firmware;
        let (iwarp, page_bytes) = (self.slot.bus.iwarp, self.firmware.page_bytes());
        answer[..5].copy_from_slice(&[
            mac,
            iwarp.into(),
            has_dpm.into(),
            windows.into(),
            page_bytes.into(),
        ]);
        self.slot.nic as u64
    }

    fn start(&mut self, [status_block, table, pages, ..]: Arguments) -> Result<()> {
        let ring = self.map_ring(table, pages)?;
        let card = self.slot.card();
        card.notifications = Some(NotificationQueue { ring, status_block, produced: 0 });
        card.mad_buffers.clear();
        Ok(())
    }

    /// Each of its QPs says which EDPM mode it wants.
    fn add_user(&mut self) -> Result<u64> {
        let (windows, room) = (self.firmware.windows, DOORBELL_BYTES / self.firmware.page_bytes());
        let page = self.nic().add_page(windows, false);
        if page >= room as usize {
            self.nic().remove_page(page);
            return Err(Errno::EINVAL);
        }
        Ok(page as u64)
    }
}

#[cfg(test)]
#[test]
fn the_module_numbers_the_commands_alike() {
    let list =
        qedr_module::SOURCE.split("enum command {").nth(1).unwrap().split('}').next().unwrap();
    let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    assert_eq!(names, <Command as strum::VariantNames>::VARIANTS);
}
