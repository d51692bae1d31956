//! Registration with whichever libibverbs loaded us.
//!
//! Anything unexpected means that we do not register, and the stock provider takes the device.

mod library;
mod ops;
mod probe;

use std::ffi::c_void;
use std::sync::OnceLock;

pub use library::Library;
use rdma_core_sys::kernel::{QEDR_ABI_VERSION, RDMA_DRIVER_QEDR};
use rdma_core_sys::provider::{Device, DeviceOps, Match};

use super::control::context::alloc_context;
use crate::error::{Error, Result};
use crate::log::{self, Level};
use crate::sync;

const QLOGIC: u16 = 0x1077;
const PCI_DEVICES: [u16; 12] = [
    0x1629, 0x1634, 0x1636, 0x1644, 0x1654, 0x1656, 0x1664, 0x1666, 0x8070, 0x8090, 0x8170, 0x8190,
];

static LIBRARY: OnceLock<Library> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

/// The libibverbs that we registered with.
pub fn library() -> Result<&'static Library> {
    LIBRARY.get().ok_or(Error::invalid("the provider is not registered"))
}

extern "C" fn on_load() {
    let errno = std::io::Error::last_os_error().raw_os_error();
    if let Err(error) = super::contain(register) {
        log::write(Level::Error, format_args!("not registering: {}", error.reason));
    }
    super::set_errno(errno.unwrap_or(0));
}

fn register() -> Result<()> {
    // A setuid program must not write to a file that its caller names.
    // SAFETY: no preconditions.
    if unsafe { libc::getauxval(libc::AT_SECURE) } == 0 {
        log::start();
    }
    Error::unsupported("s390x needs special PCI stores").unless(!cfg!(target_arch = "s390x"))?;
    let library = Library::find()?;
    let library = LIBRARY.get_or_init(|| library);

    // SAFETY: the name ends in NUL. The variable is one byte, which lasts as long as the process.
    if let Some(flag) = unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr())
            .cast::<sync::Flag>()
            .as_ref()
    } {
        sync::PROCESS_HAS_ONE_THREAD.get_or_init(|| flag);
    }

    let by_driver =
        Match { kind: Match::DRIVER_ID, driver_id: RDMA_DRIVER_QEDR.into(), ..Match::default() };
    let by_pci = |device| Match { kind: Match::PCI, vendor: QLOGIC, device, ..Match::default() };
    let matches = [&[by_driver][..], &PCI_DEVICES.map(by_pci), &[Match::default()]].concat();
    let ops = Box::new(DeviceOps {
        name: c"qedr_rs".as_ptr(),
        min_kernel_abi: QEDR_ABI_VERSION,
        max_kernel_abi: QEDR_ABI_VERSION,
        matches: matches.leak().as_ptr(),
        static_providers: 0,
        match_device: 0,
        alloc_context,
        import_context: 0,
        alloc_device,
        uninit_device,
    });
    // SAFETY: both tables are complete, and are never freed.
    unsafe { (library.register_driver)(Box::into_raw(ops)) };
    Ok(())
}

unsafe extern "C" fn alloc_device(_sysfs: *mut c_void) -> *mut Device {
    Box::into_raw(Box::default())
}

unsafe extern "C" fn uninit_device(device: *mut Device) {
    // SAFETY: it came from `alloc_device`, and libibverbs is done with it.
    drop(unsafe { Box::from_raw(device) });
}
