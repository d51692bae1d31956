//! Answers the calls of `qedr-emu-api`.

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Call;
use serde_json::{Value, json};

use crate::kernel::{self, Caller};
use crate::machine::{self, Machine};

/// Both the call and the answer are JSON.
pub fn answer(call: &[u8]) -> Result<Vec<u8>> {
    let call = serde_json::from_slice(call).or(Err(Errno::EINVAL))?;
    machine::with(|machine| carry_out(machine, call)).map(|answer| answer.to_string().into())
}

fn carry_out(machine: &mut Machine, call: Call) -> Result<Value> {
    match call {
        Call::Cq { cmd_fd, handle } => {
            return Ok(json!(Caller::of(machine, cmd_fd)?.cq_info(handle)?));
        }
        Call::Qp { cmd_fd, handle } => {
            return Ok(json!(Caller::of(machine, cmd_fd)?.qp_info(handle)?));
        }
        Call::Srq { cmd_fd, handle } => {
            return Ok(json!(Caller::of(machine, cmd_fd)?.srq_info(handle)?));
        }
        Call::DoorbellPage { cmd_fd } => {
            return Ok(json!(Caller::of(machine, cmd_fd)?.doorbell_addresses()?));
        }
        Call::NumbersElsewhere { cmd_fd } => {
            let nic = Caller::of(machine, cmd_fd)?.nic_index();
            return Ok(json!(machine.drivers[nic].qps.unsupplied()));
        }
        Call::Counters => return Ok(json!(machine.bus.output.counters())),
        Call::Objects => return Ok(json!(kernel::count_objects(machine))),
        Call::FailCommand(nth) => machine.bus.faults.failing_command = nth,
        Call::FailMmap(nth) => machine.bus.faults.failing_mmap = nth,
        Call::BorrowFreedNumbers { cmd_fd } => {
            let nic = Caller::of(machine, cmd_fd)?.nic_index();
            machine.drivers[nic].qps.borrow_freed();
        }
        Call::TakeNextFreedNumber { cmd_fd } => {
            let nic = Caller::of(machine, cmd_fd)?.nic_index();
            machine.drivers[nic].qps.take_next_freed();
        }
    }
    Ok(Value::Null)
}
