//! The process's one [`Manager`], and the thread that serves it while the program is busy.

use std::sync::{Arc, Mutex};

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};

pub use super::manager::Manager;
use crate::process::{Uninterrupted, lock, spawn};

pub static MANAGER: Mutex<Option<Manager>> = Mutex::new(None);

/// Runs `work` on the manager, which the first call starts.
pub fn with_manager<T>(work: impl FnOnce(&mut Manager) -> Result<T>) -> Result<T> {
    let _whole = Uninterrupted::new();
    let mut slot = lock(&MANAGER);
    match &mut *slot {
        Some(manager) => work(manager),
        None => work(slot.insert(start()?)),
    }
}

pub fn if_running(work: impl FnOnce(&mut Manager)) {
    lock(&MANAGER).as_mut().map(work);
}

fn start() -> Result<Manager> {
    let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
    let watched = Arc::clone(&epoll);
    spawn("qedr-cm", move || serve(&watched));
    Ok(Manager::new(epoll))
}

fn serve(epoll: &Epoll) {
    let mut ready = [EpollEvent::empty(); 16];
    loop {
        match epoll.wait(&mut ready, EpollTimeout::NONE) {
            Ok(count) => if_running(|manager| {
                for event in &ready[..count] {
                    // The id may have been destroyed since.
                    let _ = manager.serve(event.data() as u32);
                }
            }),
            Err(Errno::EINTR) => {}
            Err(_) => return,
        }
    }
}
