//! An array that any of the NIC's 16-bit counts can index, with no bounds check.

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::error::{Error, Result};

/// A power of two of items, so that a count's low bits are its index.
pub struct Cycle<T>(Box<[T]>);

impl<T: Default> Cycle<T> {
    pub fn new(at_least: u16) -> Result<Self> {
        let length = usize::from(at_least).next_power_of_two();
        let mut items = Vec::new();
        items.try_reserve_exact(length).map_err(|_| Error::no_memory("out of memory"))?;
        items.resize_with(length, T::default);
        Ok(Self(items.into()))
    }
}

impl<T> Cycle<T> {
    #[inline(always)]
    pub fn view(&self) -> CycleView<'_, T> {
        let first = NonNull::from(&*self.0).cast();
        CycleView { first, last_index: self.0.len() - 1, items: PhantomData }
    }
}

/// A [`Cycle`], in a form that stays in registers through a loop.
pub struct CycleView<'a, T> {
    first: NonNull<T>,
    last_index: usize,
    items: PhantomData<&'a [T]>,
}

impl<'a, T> CycleView<'a, T> {
    #[inline(always)]
    pub fn at(&self, count: u16) -> &'a T {
        // SAFETY: a cycle is never empty, and the index is at most the last.
        unsafe { self.first.add(usize::from(count) & self.last_index).as_ref() }
    }
}
