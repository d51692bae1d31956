//! Structures of the kernel's ABI, from bytes.

use zerocopy::FromBytes;

/// An `ib_uverbs_attr`, without its unions.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Attribute {
    pub id: u16,
    pub length: u16,
    pub flags: u16,
    pub reserved: u16,
    /// A handle, a descriptor, a value of up to eight bytes, or the address of anything else.
    pub data: u64,
}

/// Older programs send shorter structures; what they leave out is zero.
pub fn parse<T: FromBytes>(bytes: &[u8]) -> T {
    let mut whole = bytes.to_vec();
    whole.resize(size_of::<T>(), 0);
    T::read_from_bytes(&whole).expect("it has the type's size")
}

pub fn ipv6_octets(address: &rdma_core_sys::kernel::sockaddr_in6) -> [u8; 16] {
    // SAFETY: every member of the union is these 16 bytes.
    unsafe { std::mem::transmute(address.sin6_addr) }
}
