//! Verbs objects: a header that C reads and writes, followed by a body that is ours.
//!
//! A program holds a pointer to a public struct such as `ibv_qp`, and passes it to each verb. A
//! provider allocates that struct as the start of a larger one, so the pointer finds both. Three
//! types stand for the pointer, one for each stage of the object's life: [`Blank`] while it is
//! created, [`Object`] while it is used, and [`Owned`] while it is destroyed.

use std::alloc::{Layout, alloc_zeroed};
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::ptr::NonNull;

use rdma_core_sys::verbs::ibv_context;

use super::outcome::NULL_ARGUMENT;
use crate::os::error::{Error, Result, require};
use crate::os::per_process::Process;

/// Gives fields of a header our functions, such as an `ibv_qp_ex`'s `wr_send`.
macro_rules! set_functions {
    ($header:ident: $($field:ident = $function:expr;)*) => {$(
        let address = $function as *const ();
        // SAFETY: the function has the field's signature, with our types for the pointers.
        #[allow(clippy::missing_transmute_annotations)]
        let function = unsafe { std::mem::transmute(address) };
        $header.$field = Some(function);
    )*};
}
pub(super) use set_functions;

/// Our part of an object.
///
/// # Safety
/// Zeros are a valid `Header`. It starts with a `Public`, which starts with its context.
pub unsafe trait Body: Sized {
    /// What libibverbs sees.
    type Header;
    /// What programs hold a pointer to.
    type Public;
}

#[repr(C)]
struct Whole<B: Body> {
    header: B::Header,
    body: B,
    creator: Process,
}

/// A pointer to an object, as an entry point receives it.
///
/// libibverbs calls a provider only with objects of its own contexts, and a program may not destroy
/// one while a verb uses it. So it came from [`Blank::finish`], and it is live for `'a`.
#[repr(transparent)]
pub struct Object<'a, B: Body>(NonNull<Whole<B>>, PhantomData<&'a B>);

impl<B: Body> Clone for Object<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Body> Copy for Object<'_, B> {}

impl<'a, B: Body> Object<'a, B> {
    /// An object that a program named in a verb's attributes.
    ///
    /// # Safety
    /// `public` is NULL or an object of any provider that is live for `'a`, and `context` is ours.
    pub unsafe fn named(public: *mut B::Public, context: *mut ibv_context) -> Result<Self> {
        let public = NonNull::new(public).ok_or(NULL_ARGUMENT)?;
        // SAFETY: every provider's objects start with their context.
        let is_ours = unsafe { public.cast::<*mut ibv_context>().read() } == context;
        require(is_ours, Error::invalid("an object belongs to another context"))?;
        Ok(Self(public.cast(), PhantomData))
    }

    #[inline(always)]
    pub fn body(self) -> &'a B {
        // SAFETY: the object is live, and C touches only its header.
        unsafe { &(*self.0.as_ptr()).body }
    }

    #[inline(always)]
    pub fn header(self) -> *mut B::Header {
        self.0.as_ptr().cast()
    }

    #[inline(always)]
    pub fn public(self) -> *mut B::Public {
        self.0.as_ptr().cast()
    }

    pub fn context(self) -> *mut ibv_context {
        // SAFETY: the object is live, and its first field never changes.
        unsafe { self.0.cast().read() }
    }

    /// Whether this process has the object from its parent, through `fork`.
    pub fn is_inherited(self) -> bool {
        // SAFETY: the object is live, and `finish` wrote the field.
        unsafe { (*self.0.as_ptr()).creator != Process::current() }
    }
}

impl<B: Body> Deref for Object<'_, B> {
    type Target = B;

    #[inline(always)]
    fn deref(&self) -> &B {
        self.body()
    }
}

/// The argument of a verb that destroys it. If that succeeds, the program does not use it again.
#[repr(transparent)]
pub struct Owned<'a, B: Body>(Object<'a, B>);

impl<B: Body> Owned<'_, B> {
    pub fn object(&self) -> Object<'_, B> {
        self.0
    }

    /// Frees the object, unless `release` fails to take it from the kernel.
    pub fn destroy(self, release: impl FnOnce(Object<B>) -> Result<()>) -> Result<()> {
        release(self.0)?;
        // SAFETY: `release` has succeeded, and could keep no reference.
        drop(unsafe { self.into_body() });
        Ok(())
    }

    /// Frees the header.
    ///
    /// # Safety
    /// The kernel no longer has the object, and the verb that destroys it will succeed.
    pub unsafe fn into_body(self) -> B {
        // SAFETY: `Blank` allocated it as a `Box` would, and nobody uses it again.
        unsafe { Box::from_raw(self.0.0.as_ptr()) }.body
    }
}

/// An object with a header and no body yet. The kernel needs its address, and gives us the facts
/// that the body is made from.
pub struct Blank<B: Body>(NonNull<Whole<B>>);

impl<B: Body> Blank<B> {
    pub fn new() -> Result<Self> {
        // SAFETY: the layout is not empty, as it has `creator`.
        let memory = unsafe { alloc_zeroed(Layout::new::<Whole<B>>()) };
        NonNull::new(memory.cast()).map(Self).ok_or(Error::OUT_OF_MEMORY)
    }

    /// For the kernel's commands, which may keep the address.
    pub fn raw_header(&self) -> *mut B::Header {
        self.0.as_ptr().cast()
    }

    pub fn public(&self) -> *mut B::Public {
        self.0.as_ptr().cast()
    }

    pub fn header(&mut self) -> &mut B::Header {
        // SAFETY: zeros are a valid header, and no program has the object yet.
        unsafe { &mut *self.raw_header() }
    }

    pub fn finish(self, body: B) -> *mut B::Public {
        let whole = ManuallyDrop::new(self).0.as_ptr();
        // SAFETY: the allocation is a `Whole<B>`, of which only the header has been written.
        unsafe {
            (&raw mut (*whole).body).write(body);
            (&raw mut (*whole).creator).write(Process::current());
        }
        whole.cast()
    }
}

impl<B: Body> Drop for Blank<B> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout, and there is no body to drop.
        drop(unsafe { Box::from_raw(self.0.as_ptr().cast::<MaybeUninit<Whole<B>>>()) });
    }
}
