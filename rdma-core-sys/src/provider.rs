//! The private interface between libibverbs and its providers, which has no installed header.
//!
//! Only what is the same in every supported release is a struct here. The ops table, the start of
//! `verbs_context` and the tail of a QP vary, and have to be measured at run time.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::NonNull;

use crate::kernel::{ib_uverbs_cmd_hdr, ib_uverbs_ex_query_device_resp};
use crate::verbs::*;

/// The private ABI numbers whose function signatures are known.
pub const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];
/// From this ABI number on, `ibv_cmd_get_context` takes a list of descriptors.
pub const FIRST_ABI_WITH_FD_ARRAY: u32 = 57;
/// In a QP's private mask: `ibv_qp_to_qp_ex` accepts it.
pub const QP_IS_EXTENDED: u32 = 2;

/// `verbs_match_ent`. An entry of zeros ends a table.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Match {
    pub driver_data: usize,
    pub driver_id: u64,
    pub vendor: u16,
    pub device: u16,
    pub kind: u8,
}

impl Match {
    pub const PCI: u8 = 1;
    pub const DRIVER_ID: u8 = 3;
}

/// `verbs_device_ops`.
#[repr(C)]
pub struct DeviceOps {
    pub name: *const c_char,
    pub min_kernel_abi: u32,
    pub max_kernel_abi: u32,
    pub matches: *const Match,
    pub static_providers: usize,
    pub match_device: usize,
    pub alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut c_void,
    pub import_context: usize,
    pub alloc_device: unsafe extern "C" fn(*mut c_void) -> *mut Device,
    pub uninit_device: unsafe extern "C" fn(*mut Device),
}

/// `verbs_device`.
#[derive(Default)]
#[repr(C)]
pub struct Device {
    pub public: ibv_device,
    pub ops: usize,
    pub references: c_int,
    pub list_node: [usize; 2],
    pub sysfs: usize,
    pub core_support: u64,
}

/// `verbs_mr`.
#[repr(C)]
pub struct Mr {
    pub public: ibv_mr,
    pub mr_type: c_int,
    pub access: c_int,
}

/// `verbs_xrcd`.
#[repr(C)]
pub struct Xrcd {
    pub public: ibv_xrcd,
    pub comp_mask: u32,
    pub handle: u32,
}

/// `verbs_srq`.
#[repr(C)]
pub struct Srq {
    pub public: ibv_srq,
    pub srq_type: ibv_srq_type,
    pub xrcd: *mut Xrcd,
    pub cq: *mut ibv_cq,
    pub srq_num: u32,
}

/// Room for any release's `verbs_qp`.
#[repr(C)]
pub struct Qp {
    pub public: ibv_qp_ex,
    pub tail: [u64; 12],
}

/// A request as the `ibv_cmd_*` functions take it. They fill in all but `driver`.
#[derive(Default)]
#[repr(C)]
pub struct Command<Core, Driver = ()> {
    pub header: ib_uverbs_cmd_hdr,
    pub core: Core,
    pub driver: Driver,
}

#[derive(Default)]
#[repr(C)]
pub struct Response<Core, Driver = ()> {
    pub core: Core,
    pub driver: Driver,
}

/// A [`Command`] or a [`Response`]. The argument after it is its size.
pub type Buffer = *mut c_void;

pub type GetContext = unsafe extern "C" fn(*mut c_void, Buffer, usize, Buffer, usize) -> c_int;
pub type GetContextWithFds =
    unsafe extern "C" fn(*mut c_void, Buffer, usize, *mut c_void, Buffer, usize) -> c_int;

macro_rules! functions {
    ($($name:ident $(@ $version:literal)? ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libibverbs that a provider calls. A thread that is cancelled in one of
        /// them is unwound through its caller.
        pub struct Functions {
            $(pub $name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// `find` takes a name and, for a public function, its symbol version.
            ///
            /// # Safety
            /// `find` must answer from a libibverbs whose number is in [`PRIVATE_ABIS`].
            pub unsafe fn resolve(
                find: impl Fn(&CStr, Option<&CStr>) -> Option<NonNull<c_void>>,
            ) -> Option<Self> {
                Some(Self {$(
                    $name: {
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        let name = CStr::from_bytes_with_nul(name).ok()?;
                        let address = find(name, None $(.or(Some($version)))?)?;
                        // SAFETY: the function has this signature in all those releases.
                        unsafe { core::mem::transmute_copy(&address) }
                    },
                )*})
            }
        }
    };
}

functions! {
    ibv_close_device @ c"IBVERBS_1.1" (*mut ibv_context) -> c_int;
    ibv_query_gid @ c"IBVERBS_1.1" (*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_query_port @ c"IBVERBS_1.1" (*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_qp_to_qp_ex @ c"IBVERBS_1.6" (*mut ibv_qp) -> *mut ibv_qp_ex;

    _verbs_init_and_alloc_context(*mut ibv_device, c_int, usize, usize, u32) -> *mut c_void;
    verbs_set_ops(*mut c_void, *const *const ());
    verbs_uninit_context(*mut c_void);

    ibv_cmd_query_device_any(*mut ibv_context, *const ibv_query_device_ex_input,
        *mut ibv_device_attr_ex, usize, *mut ib_uverbs_ex_query_device_resp, *mut usize) -> c_int;
    ibv_cmd_query_port(*mut ibv_context, u8, *mut ibv_port_attr, Buffer, usize) -> c_int;
    ibv_cmd_alloc_pd(*mut ibv_context, *mut ibv_pd, Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_cmd_reg_mr(*mut ibv_pd, *mut c_void, usize, u64, c_int, *mut Mr,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_dereg_mr(*mut Mr) -> c_int;
    ibv_cmd_open_xrcd(*mut ibv_context, *mut Xrcd, c_int, *mut ibv_xrcd_init_attr,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_close_xrcd(*mut Xrcd) -> c_int;

    ibv_cmd_destroy_cq(*mut ibv_cq) -> c_int;

    ibv_cmd_create_qp_ex(*mut ibv_context, *mut Qp, *mut ibv_qp_init_attr_ex,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_open_qp(*mut ibv_context, *mut Qp, c_int, *mut ibv_qp_open_attr,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, Buffer, usize) -> c_int;
    ibv_cmd_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr,
        Buffer, usize) -> c_int;
    ibv_cmd_destroy_qp(*mut ibv_qp) -> c_int;

    ibv_cmd_create_srq(*mut ibv_pd, *mut ibv_srq, *mut ibv_srq_init_attr,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_create_srq_ex(*mut ibv_context, *mut Srq, *mut ibv_srq_init_attr_ex,
        Buffer, usize, Buffer, usize) -> c_int;
    ibv_cmd_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int, Buffer, usize) -> c_int;
    ibv_cmd_query_srq(*mut ibv_srq, *mut ibv_srq_attr, Buffer, usize) -> c_int;
    ibv_cmd_destroy_srq(*mut ibv_srq) -> c_int;
}

// The sizes that every release from 34 to 65 has on x86-64.
#[cfg(target_arch = "x86_64")]
const _: () = {
    assert!(size_of::<Match>() == 24 && size_of::<DeviceOps>() == 72);
    assert!(size_of::<Device>() == 712 && size_of::<ibv_context>() == 328);
    assert!(size_of::<Mr>() == 56 && size_of::<Xrcd>() == 16 && size_of::<Srq>() == 160);
    assert!(size_of::<ibv_cq_ex>() == 288);
};
