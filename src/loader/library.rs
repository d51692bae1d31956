//! Finds the functions and layouts of the libibverbs in this process.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::io::Write;
use std::mem::transmute;
use std::ptr::NonNull;

use rdma_core_sys::provider::*;

use super::probe;
use crate::kernel::Library;
use crate::os::error::{Error, Result, require};

pub type RegisterDriver = unsafe extern "C" fn(*const DeviceOps);

/// A symbol's name or version, on the stack.
struct SymbolName([u8; 48]);

impl SymbolName {
    fn new(text: fmt::Arguments) -> Self {
        let mut bytes = [0; _];
        let _ = (&mut bytes[..]).write_fmt(text);
        Self(bytes)
    }

    fn text(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}

pub fn find() -> Result<(Library, RegisterDriver)> {
    // A global search would miss a libibverbs that the program opened with RTLD_LOCAL. The handle is
    // never closed, so that the functions stay loaded.
    // SAFETY: with RTLD_NOLOAD nothing is loaded.
    let handle =
        unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    require(!handle.is_null(), Error::unsupported("libibverbs is not loaded"))?;
    let symbol = |name: &CStr, version: &CStr| {
        // SAFETY: the handle is open, and both strings end in NUL.
        NonNull::new(unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) })
    };

    // The probe finds a field that has moved, but not a function whose arguments have changed. So
    // the library's private ABI number must be one that we know.
    let known = PRIVATE_ABIS.into_iter().find_map(|abi| {
        let private = SymbolName::new(format_args!("IBVERBS_PRIVATE_{abi}"));
        let register = SymbolName::new(format_args!("verbs_register_driver_{abi}"));
        Some((abi, symbol(register.text(), private.text())?, private))
    });
    let (abi, register_driver, private) =
        known.ok_or(Error::unsupported("libibverbs has an unknown private ABI number"))?;

    let missing = Error::unsupported("libibverbs lacks a function");
    let get_context = symbol(c"ibv_cmd_get_context", private.text()).ok_or(missing)?;
    // SAFETY: the functions are a real libibverbs', of an ABI number whose signatures are known.
    unsafe {
        let functions =
            Functions::resolve(|name, public| symbol(name, public.unwrap_or(private.text())));
        let functions = functions.ok_or(missing)?;
        let probe::Layout { context_offset, qp_mask_offset, ops } = probe::measure(&functions)?;
        let get_context = transmute::<NonNull<c_void>, GetContext>(get_context);
        let library = Library { abi, functions, get_context, context_offset, qp_mask_offset, ops };
        Ok((library, transmute::<NonNull<c_void>, RegisterDriver>(register_driver)))
    }
}
