//! The libc functions that ours hide.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{sighandler_t, sigset_t};

fn resolve(address: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    if address.load(Relaxed).is_null() {
        let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("the macro ends it");
        // SAFETY: the name is a C string.
        address.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }, Relaxed);
    }
    address.load(Relaxed)
}

macro_rules! next {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_upper_case_globals)]
        mod addresses {
            use super::*;
            $(pub static $name: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());)*
        }

        /// `dlsym` is not safe in a signal handler, so it is best done with early.
        pub fn resolve_all() {
            $(resolve(&addresses::$name, concat!(stringify!($name), "\0"));)*
        }

        $(pub unsafe fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            let address = resolve(&addresses::$name, concat!(stringify!($name), "\0"));
            // SAFETY: libc has this function with this signature, and the caller keeps its contract.
            unsafe { std::mem::transmute::<*mut c_void, Function>(address)($($argument),*) }
        })*
    };
}

next! {
    fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int;
    fn access(path: *const c_char, mode: c_int) -> c_int;
    fn close(descriptor: c_int) -> c_int;
    fn read(descriptor: c_int, buffer: *mut u8, length: usize) -> isize;
    fn write(descriptor: c_int, buffer: *const u8, length: usize) -> isize;
    fn ioctl(descriptor: c_int, request: c_ulong, argument: u64) -> c_int;
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn getifaddrs(list: *mut *mut libc::ifaddrs) -> c_int;
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t;
    fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
}
