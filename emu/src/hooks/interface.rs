//! The NICs as network interfaces, for libraries that find devices with `getifaddrs`.

use std::ffi::{CString, c_int};
use std::net::Ipv4Addr;
use std::sync::OnceLock;

next! {
    fn getifaddrs(list: *mut *mut libc::ifaddrs) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut libc::ifaddrs) -> c_int {
    // SAFETY: the argument is the caller's, and holds a new list after a success.
    unsafe {
        let result = next::getifaddrs(list);
        if let (0, Some(config)) = (result, crate::run::config()) {
            append_interfaces(*list, &config.addresses);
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

/// Makes a list of the NICs, which are not marked as loopback.
fn leak_interfaces(addresses: &[Ipv4Addr]) -> *mut libc::ifaddrs {
    addresses.iter().enumerate().rfold(std::ptr::null_mut(), |ifa_next, (index, &address)| {
        Box::into_raw(Box::new(libc::ifaddrs {
            ifa_next,
            ifa_name: CString::new(format!("qedr{index}")).unwrap_or_default().into_raw(),
            ifa_flags: (libc::IFF_UP | libc::IFF_RUNNING) as _,
            ifa_addr: leak_address(address),
            ifa_netmask: leak_address(Ipv4Addr::new(255, 0, 0, 0)),
            ifa_ifu: std::ptr::null_mut(),
            ifa_data: std::ptr::null_mut(),
        }))
    })
}

/// Ends a list from `getifaddrs` with the NICs.
///
/// glibc frees a list as one block, so all lists can share their last entries.
///
/// # Safety
/// `list` must be the head of a list that `getifaddrs` has just made.
unsafe fn append_interfaces(list: *mut libc::ifaddrs, addresses: &[Ipv4Addr]) {
    static ENTRY: OnceLock<usize> = OnceLock::new();
    let entry = ENTRY.get_or_init(|| leak_interfaces(addresses) as usize);
    let mut next = list;
    // SAFETY: the caller's list is valid, and nobody else has it yet.
    while let Some(interface) = unsafe { next.as_mut() } {
        next = interface.ifa_next;
        if next.is_null() {
            interface.ifa_next = *entry as *mut _;
        }
    }
}
