//! The few commands that we send without libibverbs, because its own would do more than we want.
//!
//! An `ioctl` command names a method of an object, and has a list of numbered attributes
//! (`ib_uverbs_cmd_verbs`, in the kernel's `core/uverbs_ioctl.c`).

use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use rdma_core_sys::kernel::*;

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

    /// A place for the kernel to fill.
    fn output<T: ?Sized>(id: u32, place: &mut T) -> Self {
        Self::new(id, size_of_val(place), std::ptr::from_mut(place).expose_provenance() as u64)
    }
}

#[repr(C)]
struct Method<const ATTRIBUTES: usize>(ib_uverbs_ioctl_hdr, [Attribute; ATTRIBUTES]);

/// # Safety
/// Each attribute that the method writes to is an [`Attribute::output`] of plain data that is live.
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
#[expect(dead_code)]
pub fn query_gid_table(
    device: RawFd,
    room: &mut [MaybeUninit<ib_uverbs_gid_entry>],
) -> Result<&[ib_uverbs_gid_entry]> {
    let (entry_bytes, mut count) = (size_of::<ib_uverbs_gid_entry>() as u64, 0_u64);
    let attributes = [
        Attribute::new(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size_of::<u64>(), entry_bytes),
        Attribute::output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, room),
        Attribute::output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &mut count),
    ];
    // SAFETY: both outputs are live, and the kernel fills as many entries as it counts.
    unsafe {
        call(device, (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE), attributes)?;
        Ok(std::slice::from_raw_parts(room.as_ptr().cast(), room.len().min(count as usize)))
    }
}

/// Destroys a CQ, and returns how many of its events the program has read. libibverbs' own command
/// would wait until the `ibv_cq` had that many acknowledgements, but a CQ that has grown is several
/// kernel CQs with one `ibv_cq`.
pub fn destroy_cq(device: RawFd, handle: u32) -> Result<ib_uverbs_destroy_cq_resp> {
    let mut reported = ib_uverbs_destroy_cq_resp::default();
    let output = Attribute::output(UVERBS_ATTR_DESTROY_CQ_RESP, &mut reported);
    let (response, out_words) = (output.data, output.length / 4);
    let attributes = [Attribute::new(UVERBS_ATTR_DESTROY_CQ_HANDLE, 0, handle.into()), output];
    // SAFETY: the one output is `reported`.
    match unsafe { call(device, (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY), attributes) } {
        Err(error) if is_missing_method(error) => {}
        outcome => return outcome.map(|()| reported),
    }
    #[repr(C)]
    struct Written(ib_uverbs_cmd_hdr, ib_uverbs_destroy_cq);
    let (command, bytes) = (IB_USER_VERBS_CMD_DESTROY_CQ, size_of::<Written>());
    let request = Written(
        ib_uverbs_cmd_hdr { command, in_words: bytes as u16 / 4, out_words },
        ib_uverbs_destroy_cq { response, cq_handle: handle, reserved: 0 },
    );
    // SAFETY: the request comes with its size, and names `reported` with its length.
    let written = unsafe { libc::write(device, (&raw const request).cast(), bytes) };
    require(written.cast_unsigned() == bytes, Error::last("the kernel refused")).map(|()| reported)
}
