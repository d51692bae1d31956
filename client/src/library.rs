//! Loading libibverbs.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::sys::*;

const NAME: &str = "libibverbs.so.1";

macro_rules! exports {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions that libibverbs exports.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: libibverbs may be loaded at any time, the signatures are those of
                // <infiniband/verbs.h>, and `_loaded` keeps the functions mapped.
                unsafe {
                    let loaded = libloading::Library::new(NAME)?;
                    Ok(Self {
                        $($name: *loaded.get(stringify!($name).as_bytes())?,)*
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

exports! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_wc_status_str(ibv_wc_status) -> *const c_char;
}

/// Loads libibverbs on first use.
pub fn library() -> io::Result<&'static Library> {
    static LOADED: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
    LOADED.get_or_init(Library::load).as_ref().map_err(|cause| {
        let message = format!("cannot load {NAME} ({cause}); install rdma-core's libibverbs");
        io::Error::new(io::ErrorKind::NotFound, message)
    })
}

/// The library, for code that holds one of its objects.
pub(crate) fn verbs() -> &'static Library {
    library().expect("libibverbs made this object")
}

impl Library {
    /// The file that was loaded, with links resolved, so that its name shows the release.
    pub fn path(&self) -> io::Result<PathBuf> {
        file_containing(self.ibv_open_device as *const c_void)
    }
}

/// The shared object that holds `code`, with links resolved.
pub(crate) fn file_containing(code: *const c_void) -> io::Result<PathBuf> {
    // SAFETY: `Dl_info` is plain data, dladdr accepts any address, and on success the name is a
    // string owned by the loader.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(code, &mut info) == 0 {
            return Err(io::Error::other("the function is in no shared object"));
        }
        CStr::from_ptr(info.dli_fname)
    };
    std::fs::canonicalize(OsStr::from_bytes(name.to_bytes()))
}
