//! The functions and layouts of the libibverbs in this process.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::transmute;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use rdma_core_sys::provider::*;

use super::probe::{self, Layout};
use crate::error::{Error, Result};

pub struct Library {
    pub abi: u32,
    pub layout: Layout,
    pub(super) register_driver: unsafe extern "C" fn(*const DeviceOps),
    get_context: GetContext,
    functions: Functions,
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Library {
    pub(super) fn find() -> Result<Self> {
        // By handle, as the program may have opened it with RTLD_LOCAL. The handle is kept, so
        // that our pointers stay good.
        // SAFETY: with RTLD_NOLOAD nothing is loaded.
        let handle = unsafe {
            libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD)
        };
        Error::unsupported("libibverbs is not loaded").unless(!handle.is_null())?;
        let symbol = |name: &str, version: &CStr| {
            let name = CString::new(name).ok()?;
            // SAFETY: the handle is open, and both strings end in NUL.
            NonNull::new(unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) })
        };

        // Measuring finds moved fields but not changed signatures, so the number must be known.
        let known = PRIVATE_ABIS.into_iter().find_map(|abi| {
            let private = CString::new(format!("IBVERBS_PRIVATE_{abi}")).ok()?;
            Some((abi, symbol(&format!("verbs_register_driver_{abi}"), &private)?, private))
        });
        let (abi, register_driver, private) =
            known.ok_or(Error::unsupported("libibverbs has an unknown private ABI number"))?;

        let missing = Error::unsupported("libibverbs lacks a function");
        let get_context = symbol("ibv_cmd_get_context", &private).ok_or(missing)?;
        // SAFETY: the ABI number is one whose signatures are known.
        unsafe {
            let functions =
                Functions::resolve(|name, public| symbol(name, public.unwrap_or(&private)));
            let functions = functions.ok_or(missing)?;
            Ok(Self {
                abi,
                layout: probe::measure(&functions)?,
                register_driver: transmute::<NonNull<c_void>, unsafe extern "C" fn(*const DeviceOps)>(
                    register_driver,
                ),
                get_context: transmute::<NonNull<c_void>, GetContext>(get_context),
                functions,
            })
        }
    }

    /// `ibv_cmd_get_context`, the one function we call whose signature has changed.
    pub unsafe fn get_context(
        &self,
        context: *mut c_void,
        command: Buffer,
        command_size: usize,
        response: Buffer,
        response_size: usize,
    ) -> c_int {
        // SAFETY: the ABI number tells the signature, and the arguments are the caller's.
        unsafe {
            if self.abi < FIRST_ABI_WITH_FD_ARRAY {
                return (self.get_context)(context, command, command_size, response, response_size);
            }
            let get_context = transmute::<GetContext, GetContextWithFds>(self.get_context);
            get_context(context, command, command_size, ptr::null_mut(), response, response_size)
        }
    }
}
