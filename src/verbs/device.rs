//! A device, and whether its kind of card has passed the self-test.
//!
//! A *device* is one port of a card, such as `qedr0`. libibverbs lists the devices once, and a
//! program may then open each any number of times.

use std::ffi::CStr;
use std::io::Write;
use std::ptr;
use std::sync::OnceLock;

use qedr_passes::Card;
use rdma_core_sys::kernel::ib_uverbs_ex_query_device_resp;
use rdma_core_sys::provider;
use rdma_core_sys::verbs::*;

use crate::kernel::command;
use crate::os::error::Result;

type Path = [u8; 128];

#[derive(Default)]
#[repr(C)]
pub struct Device {
    pub header: provider::Device,
    /// Where this card's pass of the self-test would be. New firmware makes a new device.
    pass: OnceLock<Path>,
}

/// Whether `qedr-rs enable` has recorded that this kind of card passed the self-test. If we cannot
/// find out, it has not.
///
/// # Safety
/// The kernel has opened `context`, on one of our devices.
pub unsafe fn has_passed(context: *mut ibv_context) -> bool {
    // SAFETY: the device outlives its contexts, and libibverbs touches only its header.
    let pass = unsafe { &(*(*context).device.cast::<Device>()).pass };
    // Naming the card takes a command, which a host with no pass at all can save.
    if pass.get().is_none() && exists(&path(format_args!("{}", qedr_passes::DIRECTORY))) {
        // SAFETY: the caller's promise.
        let _ = unsafe { path_of_pass(context) }.map(|path| _ = pass.set(path));
    }
    pass.get().is_some_and(exists)
}

/// # Safety
/// The kernel has opened `context`.
unsafe fn path_of_pass(context: *mut ibv_context) -> Result<Path> {
    let mut device = ibv_device_attr_ex::default();
    // SAFETY: the attributes come with their size.
    unsafe { describe(context, ptr::null(), &mut device, size_of::<ibv_device_attr>()) }?;
    let ibv_device_attr { vendor_id, vendor_part_id, hw_ver, fw_ver, .. } = device.orig_attr;
    let fw_ver = fw_ver.map(|letter| letter.to_ne_bytes()[0]);
    let fw_ver =
        CStr::from_bytes_until_nul(&fw_ver).unwrap_or_default().to_str().unwrap_or_default();
    let card = Card { vendor_id, vendor_part_id, hw_ver, fw_ver };
    Ok(path(format_args!("{}/{card}", qedr_passes::DIRECTORY)))
}

fn path(text: std::fmt::Arguments) -> Path {
    let mut path = [0; _];
    let _ = (&mut path[..]).write_fmt(text);
    path
}

fn exists(path: &Path) -> bool {
    let path = CStr::from_bytes_until_nul(path).unwrap_or_default();
    // SAFETY: the path ends in NUL.
    unsafe { libc::access(path.as_ptr(), libc::F_OK) == 0 }
}

/// Fills `attributes` with the kernel's answer, and with the firmware's version as text.
///
/// # Safety
/// The kernel has opened `context`. `attributes` has `size` bytes, which is at least its `orig_attr`.
pub unsafe fn describe(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attributes: *mut ibv_device_attr_ex,
    size: usize,
) -> Result<()> {
    let mut response = ib_uverbs_ex_query_device_resp::default();
    let mut length = size_of_val(&response);
    // SAFETY: both buffers come with their sizes.
    let text = unsafe {
        command!(ibv_cmd_query_device_any(
            context,
            input,
            attributes,
            size,
            &mut response,
            &mut length
        ))?;
        &mut (*attributes).orig_attr.fw_ver
    };
    let [major, minor, revision, build] = (response.base.fw_ver as u32).to_be_bytes();
    let mut firmware = [0; 16];
    let _ = write!(&mut firmware[..], "{major}.{minor}.{revision}.{build}");
    text.iter_mut().zip(firmware).for_each(|(place, byte)| *place = byte as _);
    Ok(())
}
