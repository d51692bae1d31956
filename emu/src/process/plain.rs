//! Structures of the kernel's ABI, from bytes.

/// # Safety
/// Any bytes must be a valid value.
pub unsafe trait Plain: Default {}

/// An `ib_uverbs_attr`, without its unions.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Attribute {
    pub id: u16,
    pub length: u16,
    pub flags: u16,
    pub reserved: u16,
    /// A handle, a descriptor, a value of up to eight bytes, or the address of anything else.
    pub data: u64,
}

/// Declares types to be [`Plain`].
macro_rules! plain {
    ($($name:ty),* $(,)?) => {
        // SAFETY: these hold only integers.
        $(unsafe impl Plain for $name {})*
    };
}

mod abi {
    use rdma_core_sys::kernel::*;

    use super::{Attribute, Plain};

    plain! {
        u32, u64, Attribute, ib_uverbs_ioctl_hdr, ib_uverbs_cmd_hdr,
        ib_uverbs_ex_cmd_hdr, ib_uverbs_get_context, ib_uverbs_query_device,
        ib_uverbs_ex_query_device, ib_uverbs_query_port, ib_uverbs_alloc_pd, ib_uverbs_dealloc_pd,
        ib_uverbs_reg_mr, ib_uverbs_dereg_mr, ib_uverbs_create_comp_channel, ib_uverbs_create_cq,
        ib_uverbs_ex_create_cq, ib_uverbs_destroy_cq, ib_uverbs_create_qp, ib_uverbs_ex_create_qp,
        ib_uverbs_qp_cap, ib_uverbs_open_qp, ib_uverbs_query_qp, ib_uverbs_modify_qp,
        ib_uverbs_destroy_qp, ib_uverbs_create_srq, ib_uverbs_create_xsrq, ib_uverbs_modify_srq,
        ib_uverbs_query_srq, ib_uverbs_destroy_srq, ib_uverbs_open_xrcd, ib_uverbs_close_xrcd,
        qedr_alloc_ucontext_req, qedr_create_cq_ureq, qedr_create_qp_ureq, qedr_create_srq_ureq,
        sockaddr_in6, rdma_ucm_cmd_hdr, rdma_ucm_create_id, rdma_ucm_destroy_id, rdma_ucm_bind_ip,
        rdma_ucm_resolve_ip, rdma_ucm_resolve_route, rdma_ucm_query, rdma_ucm_connect,
        rdma_ucm_listen, rdma_ucm_accept, rdma_ucm_reject, rdma_ucm_disconnect,
        rdma_ucm_init_qp_attr, rdma_ucm_get_event, rdma_ucm_set_option, rdma_ucm_notify,
        rdma_ucm_migrate_id,
    }
}

/// Older programs send shorter structures; what they leave out is zero.
pub fn parse<T: Plain>(bytes: &[u8]) -> T {
    let mut value = T::default();
    let length = bytes.len().min(size_of::<T>());
    // SAFETY: `length` fits both, and any bytes are a valid `Plain` value.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut value).cast(), length) };
    value
}

pub fn ipv6_octets(address: &rdma_core_sys::kernel::sockaddr_in6) -> [u8; 16] {
    // SAFETY: every member of the union is these 16 bytes.
    unsafe { std::mem::transmute(address.sin6_addr) }
}
