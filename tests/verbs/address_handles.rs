//! Address handles exist in user space alone, with the kernel's checks.
#![allow(unsafe_code)]

use std::io;

use crate::support::*;

/// Creates one, and destroys it after `meanwhile`.
pub fn with_handle(
    pd: &Pd,
    change: fn(&mut ibv_ah_attr),
    meanwhile: impl FnOnce(),
) -> io::Result<()> {
    let mut path = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
    path.grh.dgid.raw = pd.context().gid(0)?;
    change(&mut path);
    // SAFETY: the PD is alive, and the handle is destroyed once.
    unsafe {
        let handle = (library()?.ibv_create_ah)(pd.raw(), &mut path);
        if handle.is_null() {
            return Err(io::Error::last_os_error());
        }
        meanwhile();
        assert_eq!(((*handle).pd, (library()?.ibv_destroy_ah)(handle)), (pd.raw(), 0));
    }
    Ok(())
}

#[test]
fn a_path_is_checked_as_the_kernel_would() {
    ours().test(|| {
        let Host { pd, .. } = Host::open(0);
        let error = |change| code(with_handle(&pd, change, || {}));
        assert_eq!(error(|path| path.is_global = 0), libc::EINVAL);
        assert_eq!(error(|path| path.port_num = 0), libc::EINVAL);
        assert_eq!(error(|path| path.port_num = 2), libc::EINVAL);
        assert_eq!(error(|path| path.grh.sgid_index = 255), libc::EINVAL);
        assert_eq!(error(|path| path.grh.sgid_index = 20), libc::ENODATA);
        // SAFETY: the call fails, so the PD stays.
        let dealloc = || unsafe { (library().unwrap().ibv_dealloc_pd)(pd.raw()) };
        with_handle(&pd, |_| {}, || assert_eq!(dealloc(), libc::EBUSY)).unwrap();
    });
}

#[test]
fn iwarp_has_none() {
    ours().flags(["--iwarp"]).test(|| {
        assert_eq!(code(with_handle(&Host::open(0).pd, |_| {}, || {})), libc::EOPNOTSUPP);
    });
}
