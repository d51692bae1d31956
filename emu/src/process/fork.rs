//! A child of `fork` starts with no NIC state, so that it does not answer for its parent.

use std::cell::RefCell;
use std::sync::MutexGuard;

use super::{Uninterrupted, signals, trap};
use crate::cm::service::{MANAGER, Manager};
use crate::machine::{self, Machine};
use crate::{lock, node};

/// Every lock, so that the child inherits none that another thread held.
struct Held {
    connections: MutexGuard<'static, Option<Manager>>,
    machine: MutexGuard<'static, Option<Machine>>,
    nodes: MutexGuard<'static, node::Table>,
    pages: MutexGuard<'static, Vec<trap::Page>>,
    _action: MutexGuard<'static, Option<libc::sigaction>>,
    _whole: Uninterrupted,
}

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

pub fn watch() {
    // SAFETY: these are safe functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

extern "C" fn before() {
    let held = Held {
        _whole: Uninterrupted::new(),
        connections: lock(&MANAGER),
        machine: lock(&machine::MACHINE),
        nodes: lock(&node::TABLE),
        pages: lock(&trap::PAGES),
        _action: lock(&signals::PROGRAM_ACTION),
    };
    // A thread that is exiting has no storage left, and forks without the locks.
    let _ = HELD.try_with(|slot| slot.replace(Some(held)));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut held)) = HELD.try_with(RefCell::take) {
        node::disown(&mut held.nodes);
        held.pages.clear();
        *held.machine = None;
        *held.connections = None;
    }
}
