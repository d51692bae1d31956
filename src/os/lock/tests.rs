use std::thread::scope;

use super::Patience::*;
use super::*;

fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    scope(|scope| scope.spawn(work).join().unwrap())
}

fn each_mode() -> [LockMode; 3] {
    // SAFETY: the tests make their calls in turn.
    let promised = unsafe { LockMode::one_thread_at_a_time() };
    [LockMode::any_thread(), LockMode::any_thread().extended(), promised]
}

#[test]
fn a_lock_taken_with_one_thread_keeps_out_the_next() {
    static HAS_ONE_THREAD: Flag = Flag::new(1);
    let lock = Lock::new((), LockMode { is_uncontended: &HAS_ONE_THREAD, has_membarrier: false });
    drop(lock.lock(Endless));
    let guard = lock.lock(Endless);
    HAS_ONE_THREAD.store(0, Relaxed);
    assert!(!elsewhere(|| lock.try_mark_busy(lock.caller.load(Relaxed) & THREAD, false, 0)));
    drop(guard);
    assert!(elsewhere(|| lock.lock(Limited).is_ok()));
}

#[test]
fn an_open_lock_admits_seizers_and_its_owner_on_any_thread() {
    for mode in each_mode() {
        let lock = Lock::new(0, mode);
        lock.lock(Endless).unwrap().keep_open();
        assert!(lock.try_lock().is_none());
        lock.lock_or_seize(|value| *value += 1).unwrap();
        elsewhere(|| *lock.seize(Endless).unwrap() += 1);
        // SAFETY: the test opened it, and makes one call at a time.
        elsewhere(|| drop(unsafe { lock.resume() }.unwrap().close()));
        assert_eq!(*lock.lock(Endless).unwrap(), 2);
    }
}

#[test]
fn no_way_in_waits_for_its_own_thread() {
    for mode in each_mode() {
        let lock = Lock::new((), mode);
        let is_stuck = || {
            let ways = [
                lock.lock(Endless).err(),
                lock.seize(Endless).err(),
                lock.lock_or_seize(|()| ()).err(),
            ];
            ways == [Some(Stuck); 3]
        };
        assert_eq!(lock.lock(Endless).map(|_interrupted| is_stuck()), Ok(true));
        assert_eq!(lock.seize(Endless).map(|_interrupted| is_stuck()), Ok(true));
        assert!(lock.lock(Endless).is_ok());
    }
}

#[test]
fn limited_patience_outlasts_a_holder_that_never_lets_go() {
    let lock = Lock::new((), LockMode::any_thread());
    let never_dropped = lock.lock(Endless).unwrap();
    assert!(elsewhere(|| lock.seize(Limited).is_err()));
    assert_ne!(lock.caller.load(Relaxed) & OVERDUE, 0, "the next waiter need not wait");
    assert!(elsewhere(|| lock.lock(Limited).is_err()));
    drop(never_dropped);
    assert!(elsewhere(|| lock.lock(Limited).is_ok()));
}

#[test]
fn long_patience_gives_up_early_only_on_a_thread_that_has_ended() {
    let lock = Lock::new((), LockMode::any_thread());
    let waits = || Waiter::new(Long).once(&lock).is_ok();
    let held = lock.lock(Endless).unwrap();
    lock.caller.fetch_or(OVERDUE, Relaxed);
    assert!(elsewhere(waits));
    let wait = Wait::after_naps(NAPS_OF_LONG_PATIENCE);
    assert!(elsewhere(|| Waiter { wait, ..Waiter::new(Long) }.once(&lock).is_err()));
    drop(held);

    elsewhere(|| std::mem::forget(lock.lock(Endless)));
    assert!(waits(), "it is not overdue yet");
    lock.caller.fetch_or(OVERDUE, Relaxed);
    assert_eq!(lock.lock_or_seize(|()| ()), Err(Stuck));
}

#[test]
fn only_the_first_waiter_waits_long_for_a_holder_that_is_stopped() {
    let lock = Lock::new((), LockMode::any_thread());
    let waits_after = |naps| {
        let mut waiter = Waiter { wait: Wait::after_naps(naps), ..Waiter::new(Long) };
        elsewhere(|| waiter.once(&lock).is_ok())
    };
    // The second round shows that an unlock forgives the holder.
    for _ in 0..2 {
        let _held = lock.lock(Endless).unwrap();
        assert_eq!([1, NAPS_OF_LONG_PATIENCE].map(waits_after), [true, false]);
        assert_eq!([0, 1].map(waits_after), [true, false]);
    }
}

#[test]
fn a_napping_waiter_turns_later_calls_away() {
    let lock = Lock::new((), LockMode::any_thread());
    lock.lock(Endless).unwrap().keep_open();
    scope(|scope| {
        let waiter = scope.spawn(|| lock.lock(Endless).map(std::mem::forget));
        while lock.seizer.load(Relaxed) != QUEUED {
            std::thread::yield_now();
        }
        // SAFETY: the test opened it.
        drop(unsafe { lock.resume() }.expect("its owner may go on").close());
        assert!(lock.try_lock().is_none());
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
    assert_eq!(lock.seizer.load(Relaxed), 0);
}

#[test]
fn no_update_is_lost_between_plain_calls_and_seizers() {
    const SEIZURES: u64 = 300;
    // SAFETY: only one thread makes calls.
    let lock = Lock::new([0_u64; 2], unsafe { LockMode::one_thread_at_a_time() });
    let add = |counts: &mut [u64; 2], own: usize| {
        counts[own] += 1;
        *counts = std::hint::black_box(*counts);
    };
    let mut calls = 0;
    scope(|scope| {
        let seize = || (0..SEIZURES).for_each(|_| add(&mut lock.seize(Endless).unwrap(), 0));
        let seizer = scope.spawn(seize);
        while !seizer.is_finished() {
            add(&mut lock.lock(Endless).unwrap(), 1);
            calls += 1;
        }
    });
    assert_eq!(*lock.lock(Endless).unwrap(), [SEIZURES, calls]);
}
