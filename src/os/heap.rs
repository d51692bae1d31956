//! Allocation that can fail. The standard `Box::new` and `Arc::new` would abort the process.

use std::alloc::{Layout, alloc, dealloc};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::error::{Error, Result};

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

/// A count of owners that gets this far stays there, and the allocation is never freed.
const COUNTLESS: u32 = u32::MAX;

#[repr(C)]
struct Allocation<T, Item> {
    owners: AtomicU32,
    last_index: u32,
    value: T,
    /// The first of `last_index + 1`.
    items: [Item; 0],
}

/// An `Arc`, which may have an array of items after its value. The array's length is a power of two.
pub struct Shared<T, Item = ()>(NonNull<Allocation<T, Item>>, PhantomData<(T, Item)>);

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
        let start: NonNull<Allocation<T, Item>> =
            allocate(Self::layout(length).ok_or(Error::OUT_OF_MEMORY)?)?;
        let owners = AtomicU32::new(1);
        // SAFETY: the layout is an `Allocation` and then `length` items. It has no owner until all
        // are written, so if `default` panics, nothing is dropped.
        unsafe {
            start.write(Allocation { owners, last_index: length - 1, value, items: [] });
            (0..length as usize).for_each(|at| first_item(start).add(at).write(Item::default()));
        }
        Ok(Self(start, PhantomData))
    }
}

/// No reference is made on the way, as that would narrow the pointer to the empty array.
#[inline(always)]
fn first_item<T, Item>(start: NonNull<Allocation<T, Item>>) -> *mut Item {
    start.as_ptr().wrapping_byte_add(std::mem::offset_of!(Allocation<T, Item>, items)).cast()
}

impl<T, Item> Shared<T, Item> {
    /// It is not aligned to a cache line. `malloc` scatters aligned blocks, and a program that goes
    /// round thousands of QPs then loses the CPU's prefetching, which makes a post three times slower.
    fn layout(length: u32) -> Option<Layout> {
        let items = Layout::array::<Item>(length as usize).ok()?;
        Some(Layout::new::<Allocation<T, Item>>().extend(items).ok()?.0)
    }

    #[inline(always)]
    fn allocation(&self) -> &Allocation<T, Item> {
        // SAFETY: `self` is an owner, so the allocation is live, and nobody has `&mut` to it.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_, T, Item> {
        View(self.0, PhantomData)
    }

    pub fn has_one_owner(&self) -> bool {
        self.allocation().owners.load(Acquire) == 1
    }

    /// Returns how many owners there were before.
    fn change_owners(&self, change: i32) -> u32 {
        let changed =
            |owners| (owners != COUNTLESS).then(|| u32::wrapping_add_signed(owners, change));
        self.allocation().owners.fetch_update(AcqRel, Acquire, changed).unwrap_or(COUNTLESS)
    }
}

impl<T, Item> Deref for Shared<T, Item> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.allocation().value
    }
}

impl<T, Item> Clone for Shared<T, Item> {
    fn clone(&self) -> Self {
        self.change_owners(1);
        Self(self.0, PhantomData)
    }
}

impl<T, Item> Drop for Shared<T, Item> {
    fn drop(&mut self) {
        let length = self.allocation().last_index + 1;
        if self.change_owners(-1) == 1
            && let Some(layout) = Self::layout(length)
        {
            // SAFETY: this was the last owner, and `with_items` made exactly these.
            unsafe {
                std::ptr::slice_from_raw_parts_mut(first_item(self.0), length as usize)
                    .drop_in_place();
                self.0.drop_in_place();
                dealloc(self.0.as_ptr().cast(), layout);
            }
        }
    }
}

/// A [`Shared`] that is borrowed. It stays in a register, where a `&Shared` would be followed anew
/// after each atomic load.
pub struct View<'a, T, Item>(NonNull<Allocation<T, Item>>, PhantomData<&'a Shared<T, Item>>);

impl<'a, T, Item> View<'a, T, Item> {
    /// The items form a ring: the low bits of `index` choose one, so there is no bounds check.
    #[inline(always)]
    pub fn item(&self, index: u32) -> &'a Item {
        // SAFETY: an owner is borrowed for `'a`, and the masked index is at most the last.
        unsafe { &*first_item(self.0).add((index & self.0.as_ref().last_index) as usize) }
    }
}

impl<T, Item> Deref for View<'_, T, Item> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: an owner is borrowed, so the allocation is live.
        unsafe { &self.0.as_ref().value }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_count_of_owners_stops_before_it_wraps() {
        let first = Shared::new(7).unwrap();
        first.allocation().owners.store(COUNTLESS - 1, Relaxed);
        drop([first.clone(), first.clone(), first.clone()]);
        assert_eq!((first.allocation().owners.load(Relaxed), *first), (COUNTLESS, 7));
    }

    #[test]
    fn no_unwritten_item_is_dropped_when_making_one_panics() {
        static DROPPED: AtomicU32 = AtomicU32::new(0);
        struct Unmakeable;
        impl Default for Unmakeable {
            fn default() -> Self {
                panic!("on purpose")
            }
        }
        impl Drop for Unmakeable {
            fn drop(&mut self) {
                DROPPED.fetch_add(1, Relaxed);
            }
        }
        assert!(std::panic::catch_unwind(|| Shared::<u8, Unmakeable>::with_items(0, 4)).is_err());
        assert_eq!(DROPPED.load(Relaxed), 0);
    }
}
