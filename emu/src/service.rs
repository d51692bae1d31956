//! The thread that takes packets from other processes and keeps the NICs' time.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::process::spawn;

/// Any other token is the number of one of the wire's ports.
const TIMER: u64 = u64::MAX;

pub enum Wake {
    Timer,
    /// Packets wait at this port of the wire.
    Port(usize),
}

/// Deals with the causes of one waking.
type Attend = fn(&mut dyn Iterator<Item = Wake>);

pub struct Service {
    epoll: Arc<Epoll>,
    timer: TimerFd,
    wakes_at: Option<Instant>,
}

impl Service {
    pub fn start(attend: Attend) -> Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        let watched = Arc::clone(&epoll);
        spawn("qedr-nic", move || serve(&watched, attend));
        Ok(Self { epoll, timer, wakes_at: None })
    }

    pub fn watch(&self, socket: impl AsFd, port: usize) -> Result<()> {
        self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, port as u64))
    }

    /// To be called for each [`Wake::Timer`].
    pub fn note_timer(&mut self) {
        self.wakes_at = None;
    }

    /// Waking early does no harm, so a timer that is already set sooner is left alone.
    pub fn wake_by(&mut self, deadline: Instant) {
        if self.wakes_at.is_none_or(|planned| deadline < planned) {
            self.wakes_at = Some(deadline);
            // Zero would stop the timer.
            let wait =
                deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let _ = self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty());
        }
    }
}

fn serve(epoll: &Epoll, attend: Attend) {
    let cause = |event: &EpollEvent| match event.data() {
        TIMER => Wake::Timer,
        port => Wake::Port(port as usize),
    };
    let mut ready = [EpollEvent::empty(); 64];
    loop {
        match epoll.wait(&mut ready, EpollTimeout::NONE) {
            Ok(count) => attend(&mut ready[..count].iter().map(cause)),
            Err(nix::Error::EINTR) => {}
            Err(error) => return eprintln!("qedr-emu: the NICs have stopped: {error}"),
        }
    }
}
