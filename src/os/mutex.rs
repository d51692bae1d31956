//! The mutex of control verbs, which may sleep. The data path has [`Lock`](super::lock::Lock).

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No holder leaves a value half changed, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
