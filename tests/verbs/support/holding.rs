//! Holding a thread inside a verb, as the scheduler might, while another thread acts.

use std::ops::Range;
use std::sync::mpsc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};
use std::{fs, panic};

use qedr_tests::{provider_code, step_while};

use super::wait_until;

/// CPU time, in hundredths of a second, that no verb needs unless it spins.
const SPINNING_TICKS: u64 = 50;
/// After this the held thread goes on, as the other may be waiting for it. On a busy machine some
/// orders then go untried, but nothing fails.
const LONGEST_HOLD: Duration = Duration::from_millis(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Running,
    Asleep,
    Spinning,
    Returned,
}

/// A thread whose activity can be seen.
pub struct Watched<'scope, T> {
    thread: ScopedJoinHandle<'scope, T>,
    stat_file: String,
}

impl<'scope, T: Send + 'scope> Watched<'scope, T> {
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> Self {
        let (tell, told) = mpsc::channel();
        let thread = scope.spawn(move || {
            tell.send(fs::read_link("/proc/thread-self").unwrap()).unwrap();
            work()
        });
        Self { thread, stat_file: format!("/proc/{}/stat", told.recv().unwrap().display()) }
    }

    pub fn activity(&self) -> Activity {
        let stat = fs::read_to_string(&self.stat_file);
        let Some(stat) = stat.ok().filter(|_| !self.thread.is_finished()) else {
            return Activity::Returned;
        };
        // These are the fields of proc(5) from the third on.
        let fields = Vec::from_iter(stat.rsplit(") ").next().unwrap().split(' '));
        let ticks: u64 = fields[11..13].iter().map(|field| field.parse::<u64>().unwrap()).sum();
        match fields[0] {
            _ if ticks >= SPINNING_TICKS => Activity::Spinning,
            "S" => Activity::Asleep,
            _ => Activity::Running,
        }
    }

    /// Waits until its activity is none of `passing`.
    pub fn after(&self, passing: &[Activity]) -> Activity {
        let mut activity = Activity::Running;
        wait_until(|| {
            activity = self.activity();
            !passing.contains(&activity)
        });
        activity
    }

    pub fn join(self) -> T {
        self.thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

/// Calls `held` before each of the provider's own instructions in `verb`, until it says false.
/// There the thread has no lock of libc's or the emulator's, so `held` may do anything.
pub fn at_each_instruction<T>(verb: impl FnOnce() -> T, held: impl FnMut() -> bool) -> T {
    step_in(&provider_code(), verb, held)
}

fn step_in<T>(code: &Range<usize>, verb: impl FnOnce() -> T, mut held: impl FnMut() -> bool) -> T {
    let mut result = None;
    step_while(&mut |next| !code.contains(&next.addr()) || held(), || result = Some(verb()));
    result.unwrap()
}

/// A place in a verb. It prints as the number of the provider's instructions before it.
pub struct Hold {
    code: Range<usize>,
    instructions: usize,
    was_reached: bool,
}

impl Hold {
    /// Runs `verb` as far as this place, and then `rival` on another thread.
    pub fn race<A, B: Send>(
        &mut self,
        verb: impl FnOnce() -> A,
        rival: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        thread::scope(|scope| {
            let (mut rival, mut started, mut passed) = (Some(rival), None, 0);
            let result = step_in(&self.code, verb, || {
                passed += 1;
                if passed > self.instructions {
                    let rival = started.insert(Watched::start(scope, rival.take().unwrap()));
                    let start = Instant::now();
                    wait_until(|| {
                        rival.activity() != Activity::Running || start.elapsed() > LONGEST_HOLD
                    });
                }
                started.is_none()
            });
            self.was_reached = started.is_some();
            (result, started.map_or_else(|| rival.unwrap()(), Watched::join))
        })
    }
}

impl std::fmt::Display for Hold {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "held after {} instructions", self.instructions)
    }
}

/// Runs `trial`, which makes one [`Hold::race`], for every `stride`th place in its verb.
pub fn for_each_hold(stride: usize, mut trial: impl FnMut(&mut Hold)) {
    let mut hold = Hold { code: provider_code(), instructions: 0, was_reached: true };
    while hold.was_reached {
        trial(&mut hold);
        hold.instructions += stride;
    }
    assert!(hold.instructions > 2 * stride, "the verb was hardly held");
}
