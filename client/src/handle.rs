//! Shared ownership of verbs objects, and the C conventions for errors.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub(crate) type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

pub(crate) struct Handle<T> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    _parents: Box<dyn Send + Sync>,
}

// SAFETY: verbs objects may be used from any thread. The kinds that may not are made only by
// unsafe functions, which pass that duty to the caller.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a verb that returns an object, or null with `errno` set.
    ///
    /// # Safety
    /// `destroy` must be right for `raw`, and `parents` must keep alive all that it depends on.
    pub unsafe fn adopt(
        raw: *mut T,
        destroy: Destroy<T>,
        parents: impl Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Arc::new(Self { raw, destroy, _parents: Box::new(parents) }))
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last reference, and the parents are dropped afterwards.
        if unsafe { (self.destroy)(self.raw()) } != 0 {
            // The object lives on, so what it uses must too: the NIC may still write there.
            std::mem::forget(std::mem::replace(&mut self._parents, Box::new(())));
        }
    }
}

/// Takes the result of a verb that returns 0 or an error code.
#[inline]
pub(crate) fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

/// Takes the result of a verb that returns 0, or -1 with `errno` set.
pub(crate) fn check_errno(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// An operation that a provider may lack.
#[inline]
pub(crate) fn offered<F>(operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

pub(crate) fn is_readable_within(fd: c_int, timeout: Duration) -> io::Result<bool> {
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let milliseconds = timeout.as_millis().try_into().unwrap_or(c_int::MAX);
    // SAFETY: one valid entry is passed.
    match unsafe { libc::poll(&mut watched, 1, milliseconds) } {
        -1 => Err(io::Error::last_os_error()),
        ready => Ok(ready > 0),
    }
}
