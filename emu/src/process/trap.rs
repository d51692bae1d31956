//! Doorbell pages are inaccessible. Each store to one faults, goes to the NIC, and is stepped over.

use std::arch::asm;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

use libc::{REG_ERR, REG_RIP, REG_RSP, ucontext_t};
use qedr_emu_api::Violation;
use qedr_nic::Host;

use super::memory;
use super::store::{self, Registers};
use crate::{lock, machine};

/// A mapping of a context's doorbell page.
#[derive(Clone)]
pub struct Page {
    pub addresses: Range<u64>,
    pub nic: usize,
    /// The NIC's number for it.
    pub number: usize,
}

/// Apart from the machine, so that a fault of the program's never waits for that.
pub static PAGES: Mutex<Vec<Page>> = Mutex::new(Vec::new());

pub fn watch(page: Page) {
    let mut pages = lock(&PAGES);
    // One that overlaps has been unmapped.
    let Range { start, end } = page.addresses;
    pages.retain(|old| old.addresses.end <= start || end <= old.addresses.start);
    pages.push(page);
}

pub fn addresses(nic: usize, number: usize) -> Option<Range<u64>> {
    let pages = lock(&PAGES);
    Some(pages.iter().find(|page| (page.nic, page.number) == (nic, number))?.addresses.clone())
}

pub fn forget(nic: usize, number: usize) {
    lock(&PAGES).retain(|page| (page.nic, page.number) != (nic, number));
}

/// Deals with a fault if it is the emulator's, and tells whether it was.
pub fn handle(address: u64, context: &mut ucontext_t) -> bool {
    const INSTRUCTION_FETCH: i64 = 1 << 4;
    let registers = &mut context.uc_mcontext.gregs;
    if let Some(next) = memory::recovery_point(registers[REG_RIP as usize] as u64) {
        registers[REG_RIP as usize] = next as i64;
        return true;
    }
    let page = lock(&PAGES).iter().find(|page| page.addresses.contains(&address)).cloned();
    let Some(page) = page.filter(|_| registers[REG_ERR as usize] & INSTRUCTION_FETCH == 0) else {
        return false;
    };
    let (stack, other) = (registers[REG_RSP as usize] as u64, context.uc_stack);
    let other = other.ss_sp as u64..other.ss_sp as u64 + other.ss_size as u64;
    let has_left_stack =
        other.contains(&(ptr::from_ref(context) as u64)) && !other.contains(&stack);
    let mut work = || ring(&page, (address - page.addresses.start) as u32, context);
    if has_left_stack {
        back_on_stack(stack, &mut work);
    } else {
        work();
    }
    true
}

#[inline(never)]
fn ring(page: &Page, offset: u32, context: &mut ucontext_t) {
    let at = context.uc_mcontext.gregs[REG_RIP as usize] as u64;
    let mut code = [0; 15];
    // The instruction may be the last of its mapping, and shorter.
    let _ = memory::read(at, &mut code);
    let (length, stored) = store::decode(&code, &registers(context));
    context.uc_mcontext.gregs[REG_RIP as usize] += length as i64;
    machine::if_running(|machine| {
        let (nic, mut host) = machine.nic(page.nic);
        match stored {
            Some(bytes) => nic.store(&mut host, page.number, offset, &bytes),
            None => {
                let details =
                    format_args!("{:02x?} at {at:#x} touched {offset:#x}", &code[..length]);
                host.violation(Violation::DoorbellNotAStore, details);
            }
        }
    });
}

fn registers(context: &ucontext_t) -> Registers {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI};
    const FIRST_EIGHT: [i32; 8] =
        [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    // Places in the XSAVE area.
    const LOW_HALVES: u64 = 160;
    const FEATURES_IN_USE: u64 = 512;
    const HIGH_HALVES: u64 = 576;
    const AVX: u8 = 1 << 2;

    let (saved, area) = (&context.uc_mcontext.gregs, context.uc_mcontext.fpregs as u64);
    let mut registers = Registers::default();
    for (number, value) in registers.general.iter_mut().enumerate() {
        let place = FIRST_EIGHT.get(number).copied().unwrap_or(REG_R8 + number as i32 - 8);
        *value = saved[place as usize] as u64;
    }
    let _ = memory::read(area + LOW_HALVES, registers.low_halves.as_flattened_mut());
    if memory::load(area + FEATURES_IN_USE).is_ok_and(|features| features[0] & AVX != 0) {
        let _ = memory::read(area + HIGH_HALVES, registers.high_halves.as_flattened_mut());
    }
    registers
}

/// Runs `work` below `stack`, as an alternate signal stack is too small for a NIC.
fn back_on_stack(stack: u64, mut work: &mut dyn FnMut()) {
    extern "C" fn enter(work: *mut &mut dyn FnMut()) {
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: `work` outlives this call. A further fault would overwrite the handler's frame
        // on the alternate stack, so that is switched off; returning from the handler restores it.
        unsafe {
            libc::sigaltstack(&none, ptr::null_mut());
            (*work)();
        }
    }
    const RED_ZONE: u64 = 128;
    // SAFETY: the interrupted code uses nothing below its red zone, and r12 survives the call.
    unsafe {
        asm!(
            "xchg rsp, r12",
            "call {enter}",
            "mov rsp, r12",
            enter = sym enter,
            inout("r12") (stack - RED_ZONE) & !15 => _,
            in("rdi") &raw mut work,
            clobber_abi("C"),
        );
    }
}
