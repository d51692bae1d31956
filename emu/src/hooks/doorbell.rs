//! Each store to a doorbell page faults, goes to the NIC, and is stepped over.

use std::ptr;

use libc::{REG_RIP, REG_RSP, ucontext_t};
use qedr_emu_api::Violation;
use qedr_nic::Host;

use super::store::{self, Registers};
use crate::machine;
use crate::process::trap::{self, Page};
use crate::process::{as_kernel, lock, memory};

/// Deals with a fault at `address` if that is in a doorbell page, and tells whether it was.
pub fn handle(address: u64, context: &mut ucontext_t) -> bool {
    let Some(page) = trap::page_at(address) else { return false };
    let alternate = context.uc_stack;
    let is_on_alternate =
        ptr::from_ref(context).addr().wrapping_sub(alternate.ss_sp.addr()) < alternate.ss_size;
    as_kernel(|| {
        // We have left that stack, so a further fault would start again at its top, over our frame.
        let disabled = libc::stack_t { ss_flags: libc::SS_DISABLE, ..alternate };
        let before = is_on_alternate.then(|| swap_alternate_stack(disabled));
        ring(&page, (address - page.addresses.start) as u32, context);
        before.map(swap_alternate_stack);
    });
    true
}

fn swap_alternate_stack(new: libc::stack_t) -> libc::stack_t {
    let mut old = new;
    // SAFETY: both pointers are to descriptions, and the new one is none or the program's own.
    unsafe { libc::sigaltstack(&new, &mut old) };
    old
}

fn ring(page: &Page, offset: u32, context: &mut ucontext_t) {
    let at = context.uc_mcontext.gregs[REG_RIP as usize] as u64;
    let mut code = [0; 15];
    // The instruction may be the last of its mapping, and shorter.
    let _ = memory::read(at, &mut code);
    // The decoder builds its tables at first use, and a child forked meanwhile would wait for ever.
    let no_fork = lock(&machine::MACHINE);
    let (length, stored) = store::decode(&code, &registers(context));
    drop(no_fork);
    context.uc_mcontext.gregs[REG_RIP as usize] += length as i64;
    let _ = machine::with(|machine| {
        let (nic, mut host) = machine.nic(page.nic);
        match stored {
            Some(bytes) => nic.store(&mut host, page.number, offset, &bytes),
            None => {
                let details =
                    format_args!("{:02x?} at {at:#x} touched {offset:#x}", &code[..length]);
                host.violation(Violation::DoorbellNotAStore, details);
            }
        }
        Ok(())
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
