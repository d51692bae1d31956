//! What Valgrind and the sanitizers are told, so that they report the program's bugs alone.
//!
//! Without those tools, each call here is a few instructions that do nothing.

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Valgrind's numbers for its client requests.
#[repr(usize)]
enum Request {
    IsRunning = 0x1001,
    RegisterStack = 0x1501,
    ChangeErrorDisablement = 0x1801,
    MakeDefinedIfAddressable = 0x4d43_000b,
}

/// Gives 0 without Valgrind.
fn ask_valgrind(request: Request, first: usize, second: usize) -> usize {
    let (words, mut answer) = ([request as usize, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to none. Valgrind knows the sequence, and reads the six words.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &words,
            inout("rdx") answer,
            options(nostack),
        );
    }
    answer
}

pub fn is_under_valgrind() -> bool {
    ask_valgrind(Request::IsRunning, 0, 0) != 0
}

/// Bytes that a kernel or a NIC has read or written have a value, padding included.
pub fn mark_initialised(address: usize, length: usize) {
    ask_valgrind(Request::MakeDefinedIfAddressable, address, length);
}

pub fn announce_stack(addresses: Range<usize>) {
    ask_valgrind(Request::RegisterStack, addresses.start, addresses.end - 1);
}

/// glibc points only into the middle of a thread's table of thread-local blocks. For a thread that
/// outlives the program, Valgrind would count the table as possibly lost.
pub fn keep_thread_reachable() {
    const ENTRY_BYTES: usize = 16;
    thread_local!(static TABLE: Cell<usize> = const { Cell::new(0) });
    let second_entry: usize;
    // SAFETY: the ABI has `fs` point at the thread's control block, which is more than two words.
    unsafe { asm!("mov {}, fs:[8]", out(reg) second_entry, options(nostack, readonly)) };
    TABLE.with(|table| std::hint::black_box(table).set(second_entry.wrapping_sub(ENTRY_BYTES)));
}

static HAVE_STARTED: AtomicBool = AtomicBool::new(false);

/// A sanitizer calls our hooks while it starts, and cannot be called back until it has.
pub fn note_started() {
    HAVE_STARTED.store(true, Relaxed);
}

type Annotation = unsafe extern "C" fn(*const c_char, c_int);

/// Calls one of ThreadSanitizer's annotations, if the program has it.
macro_rules! annotate {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: a weak symbol's entry is null or the function, which takes a file and a line.
        unsafe {
            asm!(
                concat!(".weak ", $name),
                concat!("mov {}, [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(nostack, pure, nomem, preserves_flags),
            );
            if let Some(function) = std::mem::transmute::<usize, Option<Annotation>>(address) {
                function(c"qedr-emu".as_ptr(), 0);
            }
        }
    }};
}

/// While it lives, ThreadSanitizer finds no race in what this thread does, and no order either.
pub struct Unordered {
    was_annotated: bool,
}

impl Unordered {
    pub fn new() -> Self {
        let was_annotated = HAVE_STARTED.load(Relaxed);
        if was_annotated {
            annotate!("AnnotateIgnoreReadsBegin");
            annotate!("AnnotateIgnoreSyncBegin");
        }
        Self { was_annotated }
    }
}

impl Drop for Unordered {
    fn drop(&mut self) {
        if self.was_annotated {
            annotate!("AnnotateIgnoreSyncEnd");
            annotate!("AnnotateIgnoreReadsEnd");
        }
    }
}

/// While it lives, Valgrind does not report what this thread does either. It warns of a thread that
/// ends so.
pub struct Unobserved {
    _unordered: Unordered,
}

impl Unobserved {
    pub fn new() -> Self {
        ask_valgrind(Request::ChangeErrorDisablement, 1, 0);
        Self { _unordered: Unordered::new() }
    }
}

impl Drop for Unobserved {
    fn drop(&mut self) {
        ask_valgrind(Request::ChangeErrorDisablement, -1_isize as usize, 0);
    }
}

/// The emulator is loaded ahead of AddressSanitizer, but hides none of its checks.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
