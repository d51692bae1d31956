//! Allocation that can fail. The standard `Box::new` and `Arc::new` would abort the process.

use std::alloc::{Layout, alloc, dealloc};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::os::error::{Error, Result};

fn allocate<T>(layout: Layout) -> Result<NonNull<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: both callers' layouts start with a `T`, so they are not empty.
    NonNull::new(unsafe { alloc(layout) }.cast()).ok_or(Error::OUT_OF_MEMORY)
}

pub fn try_box<T>(value: T) -> Result<Box<T>> {
    let place = allocate::<T>(Layout::new::<T>())?;
    // SAFETY: the global allocator gave this for one `T`, which is what a `Box` owns.
    unsafe {
        place.write(value);
        Ok(Box::from_raw(place.as_ptr()))
    }
}

#[repr(C)]
struct Counted<T, Item> {
    /// Each is a verbs object or a part of one, so there are far fewer than 2³².
    owners: AtomicU32,
    last_index: u32,
    value: T,
    /// The first of `last_index + 1`.
    items: [Item; 0],
}

/// An `Arc`, with a power of two of items after the value in the same allocation.
pub struct Shared<T, Item = ()>(NonNull<Counted<T, Item>>, PhantomData<(T, Item)>);

// SAFETY: as for `Arc`: any owner may read the contents, and the last one drops them.
unsafe impl<T: Send + Sync, Item: Send + Sync> Send for Shared<T, Item> {}
// SAFETY: `&Shared` gives `&T`, `&Item` and new owners, which the bounds allow.
unsafe impl<T: Send + Sync, Item: Send + Sync> Sync for Shared<T, Item> {}

impl<T> Shared<T> {
    pub fn new(value: T) -> Result<Self> {
        Self::with_items(value, 1)
    }
}

impl<T, Item: Default> Shared<T, Item> {
    pub fn with_items(value: T, at_least: u16) -> Result<Self> {
        let length = u32::from(at_least).next_power_of_two();
        let start = allocate(Self::layout(length).ok_or(Error::OUT_OF_MEMORY)?)?;
        let owners = AtomicU32::new(1);
        let shared = Self(start, PhantomData);
        // SAFETY: the layout is a `Counted` and then `length` items.
        unsafe {
            start.write(Counted { owners, last_index: length - 1, value, items: [] });
            (0..length as usize).for_each(|index| shared.first().add(index).write(Item::default()));
        }
        Ok(shared)
    }
}

impl<T, Item> Shared<T, Item> {
    /// With items it starts a cache line, so that the value and a few of them take only one.
    fn layout(length: u32) -> Option<Layout> {
        let items = Layout::array::<Item>(length as usize).ok()?;
        let line = if size_of::<Item>() > 0 { 64 } else { 1 };
        Layout::new::<Counted<T, Item>>().extend(items).ok()?.0.align_to(line).ok()
    }

    #[inline(always)]
    fn counted(&self) -> &Counted<T, Item> {
        // SAFETY: `self` is an owner, so the allocation is live, and nobody has `&mut` to it.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn first(&self) -> NonNull<Item> {
        // SAFETY: the field is inside the allocation. No reference narrows the pointer to it.
        unsafe { NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).items).cast() }
    }

    #[inline(always)]
    pub fn items(&self) -> Items<'_, Item> {
        Items { first: self.first(), last_index: self.counted().last_index, owner: PhantomData }
    }

    pub fn has_one_owner(&self) -> bool {
        self.counted().owners.load(Acquire) == 1
    }
}

impl<T, Item> Deref for Shared<T, Item> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.counted().value
    }
}

impl<T, Item> Clone for Shared<T, Item> {
    fn clone(&self) -> Self {
        self.counted().owners.fetch_add(1, Relaxed);
        Self(self.0, PhantomData)
    }
}

impl<T, Item> Drop for Shared<T, Item> {
    fn drop(&mut self) {
        let length = self.counted().last_index + 1;
        if self.counted().owners.fetch_sub(1, AcqRel) == 1
            && let Some(layout) = Self::layout(length)
        {
            // SAFETY: this was the last owner, and `with_items` made exactly these.
            unsafe {
                ptr::slice_from_raw_parts_mut(self.first().as_ptr(), length as usize)
                    .drop_in_place();
                self.0.drop_in_place();
                dealloc(self.0.as_ptr().cast(), layout);
            }
        }
    }
}

/// A [`Shared`]'s items, in a form that stays in registers through a loop.
pub struct Items<'a, Item> {
    first: NonNull<Item>,
    last_index: u32,
    owner: PhantomData<&'a [Item]>,
}

impl<'a, Item> Items<'a, Item> {
    /// The low bits of one of the NIC's counts are the index, so there is no bounds check.
    #[inline(always)]
    pub fn at(&self, count: u16) -> &'a Item {
        // SAFETY: the masked index is at most the last, and an owner is borrowed for `'a`.
        unsafe { self.first.add((u32::from(count) & self.last_index) as usize).as_ref() }
    }
}
