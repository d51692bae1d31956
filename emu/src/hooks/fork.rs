//! A child of `fork` gets a copy of its parent's objects, but does not answer for them on the wire.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use super::signals;
use crate::cm::service::{MANAGER, Manager};
use crate::machine::{self, Power};
use crate::node;
use crate::process::{Uninterrupted, heap, lock, stack, trap};

/// Every lock, so that the child inherits none that another thread held.
struct Held {
    connections: MutexGuard<'static, Option<Manager>>,
    machine: MutexGuard<'static, Power>,
    nodes: MutexGuard<'static, node::Table>,
    _pages: MutexGuard<'static, Vec<trap::Page>>,
    _actions: MutexGuard<'static, signals::Actions>,
    stacks: MutexGuard<'static, Vec<usize>>,
    heap: MutexGuard<'static, dlmalloc::Dlmalloc>,
    _whole: Uninterrupted,
}

thread_local! {
    /// With no destructor, which glibc would note in the program's heap.
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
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
        _pages: lock(&trap::PAGES),
        _actions: lock(&signals::PROGRAM_ACTIONS),
        stacks: lock(&stack::IDLE),
        heap: lock(&heap::HEAP),
    };
    HELD.set(Some(ManuallyDrop::new(held)));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        drop((held.heap, held.stacks));
        let inherited = held.nodes.clone();
        drop(held.nodes);
        stack::run(|| {
            node::inherit(&inherited);
            held.machine.leave_to_parent();
            *held.connections = None;
        });
    }
}
