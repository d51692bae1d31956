//! The few commands that we send without libibverbs, because its own would do more than we want.
//!
//! An `ioctl` command names a method of an object, and has a list of numbered attributes
//! (`ib_uverbs_cmd_verbs`, in the kernel's `core/uverbs_ioctl.c`).

use std::os::fd::RawFd;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};

use crate::os::error::{Error, Result, require};

/// `struct ib_uverbs_attr`, without its unions.
#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    flags: u16,
    reserved: u16,
    data: u64,
}

impl Attribute {
    fn new(id: u32, length: usize, data: u64) -> Self {
        let flags = UVERBS_ATTR_F_MANDATORY as u16;
        Self { id: id as u16, length: length as u16, flags, reserved: 0, data }
    }

    /// The kernel looks for a value of 1 to 8 bytes in `data` itself, and for a longer one by address.
    fn input<T>(id: u32, value: &T) -> Self {
        const { assert!(size_of::<T>() == 0 || size_of::<T>() > 8) };
        Self::new(id, size_of::<T>(), std::ptr::from_ref(value).expose_provenance() as u64)
    }

    /// A place for the kernel to fill.
    fn output<T: ?Sized>(id: u32, place: &mut T) -> Self {
        Self::new(id, size_of_val(place), std::ptr::from_mut(place).expose_provenance() as u64)
    }
}

#[repr(C)]
struct Method<const ATTRIBUTES: usize>(ib_uverbs_ioctl_hdr, [Attribute; ATTRIBUTES]);

/// # Safety
/// Each attribute that the method writes to has the address and the length of plain data.
unsafe fn call<const N: usize>(
    device: RawFd,
    (object, method): (u32, u32),
    attributes: [Attribute; N],
) -> Result<()> {
    let header = ib_uverbs_ioctl_hdr {
        length: size_of::<Method<N>>() as u16,
        object_id: object as u16,
        method_id: method as u16,
        num_attrs: N as u16,
        driver_id: RDMA_DRIVER_QEDR,
        ..Default::default()
    };
    let request = libc::_IOWR::<ib_uverbs_ioctl_hdr>(RDMA_IOCTL_MAGIC, 1);
    // SAFETY: the header gives the length of the whole, and the caller vouches for the addresses.
    let status = unsafe { libc::ioctl(device, request, &mut Method(header, attributes)) };
    if status == 0 { Ok(()) } else { Err(Error::last("the kernel refused")) }
}

/// Whether a command failed because the kernel is too old to have its method.
pub fn is_missing_method(error: Error) -> bool {
    matches!(error.errno, libc::ENOTTY | libc::EPROTONOSUPPORT)
}

/// Whether the kernel is one that takes its commands only by `write`.
pub fn lacks_ioctls(device: RawFd) -> bool {
    // SAFETY: there is no attribute. No kernel has this method, so none acts on it.
    let outcome = unsafe { call(device, (UVERBS_OBJECT_CQ, u16::MAX.into()), []) };
    outcome.is_err_and(|error| error.errno == libc::ENOTTY)
}

/// Reads the entries of the device's GID table that are in use, in one command. On a kernel before
/// 5.10 this fails, where libibverbs would quietly spend milliseconds in sysfs.
pub fn query_gid_table(
    device: RawFd,
    room: &mut [ib_uverbs_gid_entry],
) -> Result<&[ib_uverbs_gid_entry]> {
    let (entry_bytes, mut count) = (size_of::<ib_uverbs_gid_entry>() as u64, 0_u64);
    let attributes = [
        Attribute::new(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size_of::<u64>(), entry_bytes),
        Attribute::output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, room),
        Attribute::output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &mut count),
    ];
    // SAFETY: both outputs are live.
    unsafe { call(device, (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE), attributes) }?;
    Ok(room.get(..count as usize).unwrap_or_default())
}

/// Creates a CQ whose events name `user_handle`. libibverbs' own command would write to the
/// `ibv_cq` at that address, which other threads are reading if a CQ is growing.
pub fn create_cq(
    device: RawFd,
    core: ib_uverbs_create_cq,
    driver: qedr_create_cq_ureq,
) -> Result<Response<ib_uverbs_create_cq_resp, qedr_create_cq_uresp>> {
    let core = |response| ib_uverbs_create_cq { response, ..core };
    // SAFETY: these are the command's types.
    unsafe { send(device, IB_USER_VERBS_CMD_CREATE_CQ, core, driver) }
}

/// Destroys a CQ, and returns how many of its events the program has read. libibverbs' own command
/// would wait until the `ibv_cq` had that many acknowledgements, but a CQ that has grown is several
/// kernel CQs with one `ibv_cq`.
pub fn destroy_cq(device: RawFd, cq_handle: u32) -> Result<ib_uverbs_destroy_cq_resp> {
    let core = |response| ib_uverbs_destroy_cq { response, cq_handle, reserved: 0 };
    // SAFETY: these are the command's types.
    unsafe { send(device, IB_USER_VERBS_CMD_DESTROY_CQ, core, ()) }.map(|it: Response<_>| it.core)
}

/// Sends one of the commands that every kernel takes by `write`. It goes inside an `ioctl` where it
/// can, because `write` is refused after a fork or a change of user (`ib_safe_file_access`).
///
/// # Safety
/// The types are those of command `number`. `core` puts its argument where the response's address goes.
unsafe fn send<Core, Driver, CoreAnswer: Default, DriverAnswer: Default>(
    device: RawFd,
    number: u32,
    core: impl FnOnce(u64) -> Core,
    driver: Driver,
) -> Result<Response<CoreAnswer, DriverAnswer>> {
    let mut response = Response::default();
    let (bytes, answer) = (size_of::<Command<Core, Driver>>(), Attribute::output(0, &mut response));
    let (in_words, out_words) = (bytes as u16 / 4, answer.length / 4);
    let header = ib_uverbs_cmd_hdr { command: number, in_words, out_words };
    let command = Command { header, core: core(answer.data), driver };
    let driver_answer = answer.data + size_of::<CoreAnswer>() as u64;
    let attributes = [
        Attribute::new(UVERBS_ATTR_WRITE_CMD, size_of::<u64>(), number.into()),
        Attribute::input(UVERBS_ATTR_CORE_IN, &command.core),
        Attribute::input(UVERBS_ATTR_UHW_IN, &command.driver),
        Attribute::new(UVERBS_ATTR_CORE_OUT, size_of::<CoreAnswer>(), answer.data),
        Attribute::new(UVERBS_ATTR_UHW_OUT, size_of::<DriverAnswer>(), driver_answer),
    ];
    // SAFETY: either way the kernel reads `command` and fills `response`, and has both their sizes.
    unsafe {
        match call(device, (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE), attributes) {
            Err(error) if is_missing_method(error) => {
                let written = libc::write(device, (&raw const command).cast(), bytes);
                require(written.cast_unsigned() == bytes, Error::last("the kernel refused"))
            }
            outcome => outcome,
        }
    }
    .map(|()| response)
}
