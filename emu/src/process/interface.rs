//! The NIC as a network interface, for libraries that find devices with `getifaddrs`.

use std::ffi::{CStr, c_int};
use std::net::Ipv4Addr;
use std::sync::OnceLock;

const NAME: &CStr = c"qedr0";

#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut libc::ifaddrs) -> c_int {
    // SAFETY: the argument is the caller's, and holds a new list after a success.
    unsafe {
        let result = super::next::getifaddrs(list);
        if let (0, Some(config)) = (result, crate::config()) {
            append_interface(*list, config.addresses[0]);
        }
        result
    }
}

fn leak_address(address: Ipv4Addr) -> *mut libc::sockaddr {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: 0,
        sin_addr: libc::in_addr { s_addr: address.to_bits().to_be() },
        sin_zero: [0; 8],
    };
    Box::into_raw(Box::new(address)).cast()
}

/// Ends a list from `getifaddrs` with the NIC, which is not marked as loopback.
///
/// glibc frees a list as one block, so all lists can share one last entry.
///
/// # Safety
/// `list` must be the head of a list that `getifaddrs` has just made.
unsafe fn append_interface(list: *mut libc::ifaddrs, address: Ipv4Addr) {
    static ENTRY: OnceLock<usize> = OnceLock::new();
    let entry = ENTRY.get_or_init(|| {
        Box::into_raw(Box::new(libc::ifaddrs {
            ifa_next: std::ptr::null_mut(),
            ifa_name: NAME.as_ptr().cast_mut(),
            ifa_flags: (libc::IFF_UP | libc::IFF_RUNNING) as _,
            ifa_addr: leak_address(address),
            ifa_netmask: leak_address(Ipv4Addr::new(255, 0, 0, 0)),
            ifa_ifu: std::ptr::null_mut(),
            ifa_data: std::ptr::null_mut(),
        })) as usize
    });
    let mut next = list;
    // SAFETY: the caller's list is valid, and nobody else has it yet.
    while let Some(interface) = unsafe { next.as_mut() } {
        next = interface.ifa_next;
        if next.is_null() {
            interface.ifa_next = *entry as *mut _;
        }
    }
}
