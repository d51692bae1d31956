//! Decides when the injected faults strike.

use std::num::NonZeroU64;

use qedr_emu_api::Fault;
use qedr_emu_api::config::Faults;

pub struct Injector {
    settings: Faults,
    dice: fastrand::Rng,
    bursts: u64,
    packets_to_last_nic: u64,
    /// Which command from now is to fail: 1 is the next, and 0 is none.
    pub failing_command: u64,
    pub failing_mmap: u64,
}

impl Injector {
    pub fn new(settings: &Faults) -> Self {
        Self {
            settings: settings.clone(),
            dice: fastrand::Rng::with_seed(settings.seed),
            bursts: 0,
            packets_to_last_nic: 0,
            failing_command: settings.fail_command.map_or(0, NonZeroU64::get),
            failing_mmap: settings.fail_mmap.map_or(0, NonZeroU64::get),
        }
    }

    /// To be asked once at each opportunity for `fault`.
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let mut by_chance =
            |chance: Option<f64>| chance.is_some_and(|chance| self.dice.f64() < chance);
        let after = |count: &mut u64, spared: Option<u64>| {
            *count += 1;
            spared.is_some_and(|spared| *count > spared)
        };
        let in_turn = |turns: &mut u64| std::mem::replace(turns, turns.saturating_sub(1)) == 1;
        match fault {
            Fault::DroppedDoorbell => by_chance(self.settings.drop_doorbells),
            Fault::AbortedDpm => by_chance(self.settings.abort_dpm),
            Fault::LostPacket => by_chance(self.settings.lose_packets),
            Fault::ReorderedPacket => by_chance(self.settings.reorder_packets),
            Fault::DpmOff => after(&mut self.bursts, self.settings.dpm_off_after),
            Fault::DeadNic => after(&mut self.packets_to_last_nic, self.settings.die_after),
            Fault::FailedCommand => in_turn(&mut self.failing_command),
            Fault::FailedMmap => in_turn(&mut self.failing_mmap),
            // It follows from a dropped doorbell.
            Fault::DoorbellReplay => false,
        }
    }
}
