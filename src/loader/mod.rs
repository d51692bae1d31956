//! Registering with whichever libibverbs loaded us.
//!
//! Programs link to libibverbs, which has no code for any NIC. That is in *providers*: libraries
//! that it loads when a program first lists the devices. Each registers from a constructor, with the
//! PCI ids that it serves, and the first that matches a device gets it.
//!
//! The interface between the two is private, and changes between releases. A C provider is rebuilt
//! for each. This one is a single file for all of them, so it looks before it registers:
//!
//! - `library` finds libibverbs' private functions.
//! - `probe` measures its private structs.
//! - `ops` lists our verbs, and how the probe can find the place of each.
//!
//! If anything is unexpected we do not register, and the stock provider takes the device.

mod library;
mod ops;
mod probe;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use rdma_core_sys::kernel::{QEDR_ABI_VERSION, RDMA_DRIVER_QEDR};
use rdma_core_sys::provider::{Device, DeviceOps, Match};

use crate::counts::process as stats;
use crate::hw::reverse;
use crate::kernel::LIBRARY;
use crate::os::error::{Error, Result, require};
use crate::os::heap::try_box;
use crate::os::lock::{Flag, LockMode};
use crate::os::log::{self, Level};
use crate::os::per_process;
use crate::verbs::context::alloc_context;
use crate::verbs::device;
use crate::verbs::outcome::{contain, set_errno};

const QLOGIC: u16 = 0x1077;
const PCI_DEVICES: [u16; 12] = [
    0x1629, 0x1634, 0x1636, 0x1644, 0x1654, 0x1656, 0x1664, 0x1666, 0x8070, 0x8090, 0x8170, 0x8190,
];

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

extern "C" fn on_exit() {
    let _ = contain(|| {
        stats::finish();
        Ok(())
    });
}

extern "C" fn in_forked_child() {
    // This comes first, as it must still find the parent's counts.
    stats::leave_parent();
    per_process::count_fork();
}

extern "C" fn on_load() {
    let errno = std::io::Error::last_os_error().raw_os_error();
    if let Err(error) = contain(register) {
        log::write(Level::Error, format_args!("not registering: {}", error.reason));
    }
    set_errno(errno.unwrap_or(0));
}

fn register() -> Result<()> {
    log::start();
    require(!cfg!(target_arch = "s390x"), Error::unsupported("s390x needs special PCI stores"))?;
    require(reverse::is_offered(), Error::unsupported("the CPU has no SSSE3"))?;
    let (library, register_driver) = library::find()?;
    LIBRARY.get_or_init(|| library);
    stay_loaded()?;

    // SAFETY: the name ends in NUL. glibc's variable is one byte, which lasts as long as the process
    // and is cleared before a second thread starts.
    unsafe {
        let flag = libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr());
        flag.cast::<Flag>().as_ref().inspect(|flag| LockMode::follow(flag));
    }

    // SAFETY: the handler makes only calls that are allowed after a fork, and this library stays loaded.
    let status = unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    require(status == 0, Error::OUT_OF_MEMORY)?;

    let by_driver =
        Match { kind: Match::DRIVER_ID, driver_id: RDMA_DRIVER_QEDR.into(), ..Match::default() };
    let by_pci = |device| Match { kind: Match::PCI, vendor: QLOGIC, device, ..Match::default() };
    let mut matches = Vec::new();
    matches.try_reserve_exact(PCI_DEVICES.len() + 2)?;
    matches
        .extend([by_driver].into_iter().chain(PCI_DEVICES.map(by_pci)).chain([Match::default()]));
    let ops = try_box(DeviceOps {
        name: c"qedr_rs".as_ptr(),
        min_kernel_abi: QEDR_ABI_VERSION,
        max_kernel_abi: QEDR_ABI_VERSION,
        matches: matches.as_ptr(),
        static_providers: 0,
        match_device: 0,
        alloc_context,
        import_context: 0,
        alloc_device,
        uninit_device,
    })?;
    matches.leak();
    // SAFETY: both tables are complete, and are never freed.
    unsafe { register_driver(Box::into_raw(ops)) };
    Ok(())
}

/// libibverbs never forgets a provider, so `dlclose` must not unload one that has registered.
fn stay_loaded() -> Result<()> {
    let mut ours = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `ours` if it succeeds. With RTLD_NOLOAD nothing is loaded.
    unsafe {
        let is_found = libc::dladdr(on_load as *const c_void, ours.as_mut_ptr()) != 0;
        require(is_found, Error::unsupported("the provider cannot find its own file"))?;
        let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        libc::dlopen(ours.assume_init().dli_fname, flags);
    }
    Ok(())
}

unsafe extern "C" fn alloc_device(_sysfs: *mut c_void) -> *mut Device {
    try_box(device::Device::default()).map_or(ptr::null_mut(), Box::into_raw).cast()
}

unsafe extern "C" fn uninit_device(device: *mut Device) {
    // SAFETY: it came from `alloc_device`, and libibverbs is done with it.
    drop(unsafe { Box::from_raw(device.cast::<device::Device>()) });
}
