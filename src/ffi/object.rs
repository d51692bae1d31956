//! Verbs objects: a header that C reads and writes, followed by our own state.

use std::alloc::{Layout, alloc_zeroed};
use std::mem::MaybeUninit;

use crate::error::{Error, Result};

/// Our part of an object.
pub trait Body: Sized {
    /// What libibverbs sees. Zeros are a valid one.
    type Header;
    /// The start of the header, which is what programs hold a pointer to.
    type Public;

    /// The object's body. It lives until the object is destroyed.
    #[inline(always)]
    unsafe fn of<'a>(public: *mut Self::Public) -> &'a Self {
        // SAFETY: by the verb's contract this is an `Object<Self>`. C never touches the body.
        unsafe { &(*public.cast::<Object<Self>>()).body }
    }

    unsafe fn destroy(public: *mut Self::Public) {
        // SAFETY: by the verb's contract it came from `Blank::finish`, and is not used again.
        drop(unsafe { Box::from_raw(public.cast::<Object<Self>>()) });
    }
}

#[repr(C)]
struct Object<B: Body> {
    header: B::Header,
    body: B,
}

/// An object with a header and no body yet. The kernel needs its address, and gives us the facts
/// that the body is made from.
pub struct Blank<B: Body>(*mut Object<B>);

impl<B: Body> Blank<B> {
    pub fn new() -> Result<Self> {
        // SAFETY: a header is never empty.
        let memory = unsafe { alloc_zeroed(Layout::new::<Object<B>>()) };
        Error::no_memory("out of memory").unless(!memory.is_null())?;
        Ok(Self(memory.cast()))
    }

    pub fn header(&self) -> *mut B::Header {
        self.0.cast()
    }

    pub fn public(&self) -> *mut B::Public {
        self.0.cast()
    }

    pub fn finish(self, body: B) -> *mut B::Public {
        let object = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the allocation is an `Object<B>`, whose body has not been written.
        unsafe { (&raw mut (*object).body).write(body) };
        object.cast()
    }
}

impl<B: Body> Drop for Blank<B> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout, and there is no body to drop.
        drop(unsafe { Box::from_raw(self.0.cast::<MaybeUninit<Object<B>>>()) });
    }
}
