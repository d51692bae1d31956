//! Reaching the libc functions that ours hide.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nix::errno::Errno;

/// The definition of a function that comes after ours: a sanitizer's, or libc's.
pub struct Symbol {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

/// Before 2.36, glibc's `dlsym` would find the oldest versions of these.
const VERSIONS: [(&str, &CStr); 4] = [
    ("realpath", c"GLIBC_2.3"),
    ("nftw", c"GLIBC_2.3.3"),
    ("glob", c"GLIBC_2.27"),
    ("timer_create", c"GLIBC_2.3.3"),
];

impl Symbol {
    /// The name ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            self.address.store(self.look_up(), Relaxed);
        }
        self.address.load(Relaxed)
    }

    fn look_up(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            Errno::ENOSYS.set();
            -1
        }
        let name = self.name.as_ptr().cast();
        // SAFETY: the name and the version are C strings.
        unsafe {
            let address = match VERSIONS.iter().find(|(stem, _)| self.name.starts_with(stem)) {
                Some((_, version)) => libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()),
                None => libc::dlsym(libc::RTLD_NEXT, name),
            };
            if !address.is_null() {
                return address;
            }
            // This libc is older than the function. The program must not find our error.
            libc::dlerror();
            missing as *mut c_void
        }
    }
}

/// Has the loader call a function before the program starts.
macro_rules! on_load {
    ($function:expr) => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static ON_LOAD: extern "C" fn() = $function;
        };
    };
}

/// Makes a module `next`, whose functions call the definitions after ours.
macro_rules! next {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        mod next {
            use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

            #[allow(unused_imports)]
            use super::*;

            #[allow(non_upper_case_globals)]
            mod symbols {
                use crate::hooks::next::Symbol;
                $(pub static $name: Symbol = Symbol::new(concat!(stringify!($name), "\0"));)*
            }

            static IS_RESOLVED: AtomicBool = AtomicBool::new(false);

            /// `dlsym` is not safe in a signal handler, so it is best done with early.
            extern "C" fn resolve() {
                $(symbols::$name.address();)*
                IS_RESOLVED.store(true, Relaxed);
            }
            on_load!(resolve);

            #[allow(dead_code)]
            pub fn is_resolved() -> bool {
                IS_RESOLVED.load(Relaxed)
            }

            $(pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let address = symbols::$name.address();
                // SAFETY: the function has this signature, and the caller keeps its contract.
                unsafe { std::mem::transmute::<*mut libc::c_void, Function>(address)($($argument),*) }
            })*
        }
    };
}

/// Exports further names for functions of ours.
macro_rules! aliases {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: both names have the same contract.
            unsafe { $call }
        }
    )*};
}

/// The registers in which x86-64 passes integers and pointers, variadic or not.
pub type Arguments = [usize; 6];
/// Calls the definition after ours.
pub type Forward = unsafe fn(Arguments) -> usize;

/// Exports functions of which one argument matters to us. Each calls
/// `filter(arguments, index of that one, forward)`.
macro_rules! filtered {
    ($($filter:ident($index:literal): $($name:ident)*;)*) => {
        mod filtered {
            use super::*;

            next! {$($(
                fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize;
            )*)*}

            $($(
                #[unsafe(no_mangle)]
                unsafe extern "C-unwind" fn $name(
                    a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
                ) -> usize {
                    // SAFETY: the arguments are the caller's, and the index fits this function.
                    unsafe {
                        $filter([a, b, c, d, e, f], $index, |[a, b, c, d, e, f]| {
                            next::$name(a, b, c, d, e, f)
                        })
                    }
                }
            )*)*
        }
    };
}

/// A result as libc gives it.
pub fn to_c<T: From<i8>>(result: nix::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        error.set();
        T::from(-1)
    })
}
