//! Telling a forked child from its parent.
//!
//! `fork` copies all of a process's memory, but only the thread that called it. A lock that another
//! thread held at that moment stays locked in the child for ever. So a child must not wait for its
//! parent's locks, and whatever the threads of a process share is made anew in each child.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::error::Result;
use super::heap::try_box;

/// How many forks lie between this process and the one that loaded the provider.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The loader has `pthread_atfork` call this in each child.
pub fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Differs between a process and each of its ancestors. Unlike a process id, it takes no system call.
#[derive(Clone, Copy, PartialEq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }
}

/// A static value that each process makes for itself when it first needs one, and never frees.
///
/// A `OnceLock` would not do, because a child waits for ever on one that its parent was filling.
pub struct PerProcess<T: 'static>(AtomicPtr<(Process, T)>, PhantomData<&'static T>);

impl<T: Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's value, if it has made one.
    pub fn get(&self) -> Option<&'static T> {
        self.latest().filter(|(maker, _)| *maker == Process::current()).map(|(_, value)| value)
    }

    /// `make` is given the nearest ancestor's value. If two threads make one, the first is kept.
    pub fn get_or_make(&self, make: impl Fn(Option<&'static T>) -> T) -> Result<&'static T> {
        loop {
            let inherited = match self.latest() {
                Some((maker, value)) if *maker == Process::current() => return Ok(value),
                inherited => inherited,
            };
            let value = make(inherited.map(|(_, value)| value));
            let new = Box::into_raw(try_box((Process::current(), value))?);
            let old = inherited.map_or(ptr::null(), ptr::from_ref).cast_mut();
            if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
                // SAFETY: it came from a box, and no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn latest(&self) -> Option<&'static (Process, T)> {
        // SAFETY: the pointer is NULL, or came from a box that is never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}
