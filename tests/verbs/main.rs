//! The provider's behaviour through the real libibverbs, on the emulator.

mod batches;
mod completions;
mod differential;
mod domains;
mod doorbells;
mod events;
mod fences;
mod fork;
mod injected_faults;
mod kernels;
mod leaks;
mod limits;
mod logging;
mod opcodes;
mod quiet_data_path;
mod shared_receives;
mod states;
mod stock_faults;
mod stress;
mod support;
mod trap;
mod windows;
