//! Turns the numbers in a CQE into references, or into nothing.
//!
//! Each CQ has its own tables, so a CQE can reach only queues that complete there. Removal takes
//! the CQ's lock, so a poller's references outlive no queue. Insertion does not, as a thread may
//! create QPs while another polls a single-threaded CQ.

use std::ptr;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{self, Held, Mutex, Sharing, SpinLock};

/// A set of [`Table`]s, and the lock that their readers hold.
#[derive(Default)]
pub struct Handles<Tables> {
    lock: SpinLock,
    tables: Tables,
}

impl<Tables> Handles<Tables> {
    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn lock(&self) -> Lookup<'_, Tables> {
        // SAFETY: this takes the lock.
        unsafe { self.enter(Sharing::Threads) }
    }

    /// # Safety
    /// With [`Sharing::OneThread`], no other `Lookup` of these tables may exist meanwhile.
    #[inline(always)]
    pub unsafe fn enter(&self, sharing: Sharing) -> Lookup<'_, Tables> {
        Lookup { _held: self.lock.lock(sharing), tables: &self.tables }
    }
}

/// The sole right to read from the tables and to remove from them.
pub struct Lookup<'a, Tables> {
    tables: &'a Tables,
    _held: Held<'a>,
}

impl<Tables> Lookup<'_, Tables> {
    /// The entry at `index`, if it was published under `key`.
    #[inline(always)]
    pub fn get<T>(&self, table: fn(&Tables) -> &Table<T>, index: u16, key: u64) -> Option<&T> {
        let table = table(self.tables);
        if usize::from(index) >= table.length.load(Acquire) {
            return None;
        }
        // SAFETY: an array is published before its length, and arrays only grow and are not freed.
        let slot = unsafe { &*table.slots.load(Acquire).add(index.into()) };
        if slot.key.load(Acquire) != key {
            return None;
        }
        // SAFETY: the value is null or owned by the table until `remove`, which needs `&mut self`.
        unsafe { slot.value.load(Acquire).as_ref() }
    }

    /// Empties `index` and frees it for reuse.
    pub fn remove<T>(&mut self, table: fn(&Tables) -> &Table<T>, index: u16) -> Option<Arc<T>> {
        let mut books = sync::lock(&table(self.tables).books);
        let (slot, entry) = books.at(index)?;
        slot.key.store(0, Relaxed);
        slot.value.store(ptr::null_mut(), Relaxed);
        let removed = std::mem::replace(entry, Entry::Free);
        books.first_free = books.first_free.min(index.into());
        match removed {
            Entry::Published(value) => Some(value),
            _ => None,
        }
    }
}

pub struct Table<T> {
    slots: AtomicPtr<Slot<T>>,
    length: AtomicUsize,
    books: Box<Mutex<Books<T>>>,
}

struct Slot<T> {
    key: AtomicU64,
    value: AtomicPtr<T>,
}

enum Entry<T> {
    Free,
    Reserved,
    Published(Arc<T>),
}

/// What only writers need.
struct Books<T> {
    /// The last is current. A reader may still be in an earlier one.
    arrays: Vec<Vec<Slot<T>>>,
    entries: Vec<Entry<T>>,
    /// No entry below this is free.
    first_free: usize,
}

impl<T> Books<T> {
    fn at(&mut self, index: u16) -> Option<(&Slot<T>, &mut Entry<T>)> {
        let index = usize::from(index);
        self.arrays.last()?.get(index).zip(self.entries.get_mut(index))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let books = Books { arrays: Vec::new(), entries: Vec::new(), first_free: 0 };
        let (slots, length) = (AtomicPtr::new(ptr::null_mut()), AtomicUsize::new(0));
        Self { slots, length, books: Box::new(Mutex::new(books)) }
    }
}

impl<T> Table<T> {
    /// Sets aside the lowest free index.
    pub fn reserve(&self) -> Result<u16> {
        let mut books = sync::lock(&self.books);
        let later = books.entries.iter().skip(books.first_free);
        let free = books.first_free + later.take_while(|e| !matches!(e, Entry::Free)).count();
        let index = u16::try_from(free).map_err(|_| Error::no_memory("65536 queues on one CQ"))?;
        self.grow_to_hold(&mut books, index);
        if let Some((_, entry)) = books.at(index) {
            *entry = Entry::Reserved;
        }
        books.first_free = free + 1;
        Ok(index)
    }

    /// Makes `value` visible at `index`, unless something else already is.
    pub fn publish(&self, index: u16, key: u64, value: Arc<T>) -> Result<()> {
        let mut books = sync::lock(&self.books);
        self.grow_to_hold(&mut books, index);
        let Some((slot, entry @ (Entry::Free | Entry::Reserved))) = books.at(index) else {
            return Err(Error::invalid("the kernel gave two queues one number"));
        };
        slot.value.store(Arc::as_ptr(&value).cast_mut(), Release);
        slot.key.store(key, Release);
        *entry = Entry::Published(value);
        Ok(())
    }

    fn grow_to_hold(&self, books: &mut Books<T>, index: u16) {
        let length = (usize::from(index) + 1).next_power_of_two();
        if length <= books.entries.len() {
            return;
        }
        let old = books.arrays.last().into_iter().flatten();
        let old = old.map(|slot| (slot.key.load(Relaxed), slot.value.load(Relaxed)));
        let array: Vec<_> = (old.chain(std::iter::repeat((0, ptr::null_mut()))).take(length))
            .map(|(key, value)| Slot { key: AtomicU64::new(key), value: AtomicPtr::new(value) })
            .collect();
        self.slots.store(array.as_ptr().cast_mut(), Release);
        self.length.store(length, Release);
        books.arrays.push(array);
        books.entries.resize_with(length, || Entry::Free);
    }
}
