//! The little that we ask of the kernel without libibverbs.

use std::mem::size_of_val;
use std::os::fd::RawFd;

use rdma_core_sys::kernel::*;

use super::context::OpenContext;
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

#[repr(C)]
struct Method<const ATTRIBUTES: usize>(ib_uverbs_ioctl_hdr, [Attribute; ATTRIBUTES]);

/// Calls a method of the kernel's CQ object.
///
/// # Safety
/// Each attribute with a length has the address of that many writable bytes.
unsafe fn call<const N: usize>(
    device: RawFd,
    method: u32,
    attributes: [Attribute; N],
) -> Result<()> {
    let header = ib_uverbs_ioctl_hdr {
        length: size_of::<Method<N>>() as u16,
        object_id: UVERBS_OBJECT_CQ as u16,
        method_id: method as u16,
        num_attrs: N as u16,
        driver_id: RDMA_DRIVER_QEDR,
        ..Default::default()
    };
    let request = libc::_IOWR::<ib_uverbs_ioctl_hdr>(RDMA_IOCTL_MAGIC, 1);
    // SAFETY: the header gives the length of the whole, and the caller vouches for the addresses.
    let status = unsafe { libc::ioctl(device, request, &mut Method(header, attributes)) };
    require(status == 0, Error::last("the kernel refused"))
}

/// Whether the kernel is one that takes its commands only by `write`.
pub fn lacks_ioctls(device: RawFd) -> bool {
    // SAFETY: there is no attribute. No kernel has this method, so none acts on it.
    unsafe { call(device, u32::from(u16::MAX), []) }.is_err_and(|error| error.errno == libc::ENOTTY)
}

/// Destroys a CQ, and returns how many events the program has read of it. libibverbs' own command
/// would wait for as many acknowledgements in one header, which several rings share.
pub fn destroy_cq(context: OpenContext, handle: u32) -> Result<ib_uverbs_destroy_cq_resp> {
    let mut reported = ib_uverbs_destroy_cq_resp::default();
    let (device, length) = (context.device, size_of_val(&reported) as u16);
    let address = (&raw mut reported).expose_provenance() as u64;
    let attribute = |id: u32, length, data| Attribute {
        id: id as u16,
        length,
        flags: UVERBS_ATTR_F_MANDATORY as u16,
        reserved: 0,
        data,
    };
    let attributes = [
        attribute(UVERBS_ATTR_DESTROY_CQ_HANDLE, 0, handle.into()),
        attribute(UVERBS_ATTR_DESTROY_CQ_RESP, length, address),
    ];
    // SAFETY: the one address is that of `reported`, with its length.
    match unsafe { call(device, UVERBS_METHOD_CQ_DESTROY, attributes) } {
        Err(Error { errno: libc::ENOTTY | libc::EPROTONOSUPPORT, .. }) => {}
        outcome => return outcome.map(|()| reported),
    }
    #[repr(C)]
    struct Written(ib_uverbs_cmd_hdr, ib_uverbs_destroy_cq);
    let (command, bytes) = (IB_USER_VERBS_CMD_DESTROY_CQ, size_of::<Written>());
    let request = Written(
        ib_uverbs_cmd_hdr { command, in_words: bytes as u16 / 4, out_words: length / 4 },
        ib_uverbs_destroy_cq { response: address, cq_handle: handle, reserved: 0 },
    );
    // SAFETY: the request comes with its size, and names `reported` with its length.
    let written = unsafe { libc::write(device, (&raw const request).cast(), bytes) };
    require(written.cast_unsigned() == bytes, Error::last("the kernel refused")).map(|()| reported)
}
