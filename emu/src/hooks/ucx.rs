//! Gives shared memory back to a UCX that cannot use the NIC in its place.

use std::env;
use std::ffi::c_uint;

use qedr_emu_api::UCX_TLS;

/// The first release that connects its QPs by TCP.
const NEEDS_NO_UD: [c_uint; 2] = [1, 16];

/// An older one would be left with TCP, on which MPICH may hang in `MPI_Finalize`. Only the
/// process itself can tell which UCX it has.
pub fn spare_old_release() {
    type GetVersion = unsafe extern "C" fn(&mut c_uint, &mut c_uint, &mut c_uint);
    if env::var_os("UCX_TLS").is_none_or(|transports| transports != UCX_TLS) {
        return;
    }
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: UCX's function has that signature. The program has not started, so no thread of its
    // reads the environment.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"ucp_get_version".as_ptr());
        let Some(get_version) = std::mem::transmute::<*mut _, Option<GetVersion>>(address) else {
            libc::dlerror();
            return;
        };
        get_version(&mut major, &mut minor, &mut patch);
        if [major, minor] < NEEDS_NO_UD {
            env::set_var("UCX_TLS", "^ib");
        }
    }
}
