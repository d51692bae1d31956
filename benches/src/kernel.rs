//! Stands between the libraries and the emulator, to take the emulated kernel's time out of a
//! measurement. A program's own definition of a libc function comes before a preloaded one.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::io::Result;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cost {
    /// With the system calls that the emulator does not answer, such as those that map a ring.
    pub nanoseconds: f64,
    pub commands: f64,
}

#[derive(Clone, Copy, Default)]
struct InKernel {
    time: Duration,
    commands: u32,
}

thread_local! {
    /// Set during a measurement, but not while the emulator makes calls of its own.
    static SO_FAR: Cell<Option<InKernel>> = const { Cell::new(None) };
}

pub fn cost_outside(work: impl FnOnce() -> Result<()>) -> Result<Cost> {
    SO_FAR.set(Some(InKernel::default()));
    let start = Instant::now();
    let (result, elapsed) = (work(), start.elapsed());
    let InKernel { time, commands } = SO_FAR.take().expect("every call has returned");
    result.map(|()| Cost {
        nanoseconds: (elapsed - time).as_nanos() as f64,
        commands: commands.into(),
    })
}

/// The registers in which x86-64 passes integers and pointers, variadic or not.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// Defines functions that call the emulator's. Each has the commands that one call sends, and a
/// test of its arguments for whether the emulator answers it.
macro_rules! intercept {
    ($($name:ident: $commands:literal, $is_emulated:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
            // SAFETY: the name is a C string, and the next definition gets the caller's arguments.
            unsafe {
                if NEXT.load(Relaxed).is_null() {
                    let name = concat!(stringify!($name), "\0").as_ptr().cast();
                    NEXT.store(libc::dlsym(libc::RTLD_NEXT, name), Relaxed);
                }
                let next = std::mem::transmute::<*mut c_void, Function>(NEXT.load(Relaxed));
                let is_emulated = SO_FAR.get().is_some() && $is_emulated([a, b, c, d, e, f]);
                let call = || next(a, b, c, d, e, f);
                if is_emulated { in_kernel($commands, call) } else { call() }
            }
        }
    )*};
}

intercept! {
    ioctl: 1, always;
    write: 1, always;
    close: 0, always;
    mmap: 0, maps_a_file;
    mmap64: 0, maps_a_file;
    open: 0, opens_the_device;
    open64: 0, opens_the_device;
}

fn always(_: [usize; 6]) -> bool {
    true
}

fn maps_a_file([_, _, _, flags, ..]: [usize; 6]) -> bool {
    flags as i32 & libc::MAP_ANONYMOUS == 0
}

unsafe fn opens_the_device([path, ..]: [usize; 6]) -> bool {
    // SAFETY: the caller passes the arguments of `open`, whose first is a C string.
    unsafe { CStr::from_ptr(path as *const c_char) }.to_string_lossy().contains("/infiniband")
}

fn in_kernel(commands: u32, call: impl FnOnce() -> usize) -> usize {
    let (before, start) = (SO_FAR.take(), Instant::now());
    let result = call();
    let add = |it: InKernel| InKernel {
        time: it.time + start.elapsed(),
        commands: it.commands + commands,
    };
    SO_FAR.set(before.map(add));
    result
}
