//! The providers and builds that one run compares.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;
use serde::de::DeserializeOwned;

use crate::meter::median;
use crate::worker::{Provider, Question, Role, Worker};

/// What a table with figures for the shortcuts must say.
pub const SHORTCUTS_NEED_A_PASS: &str = "The figures with the shortcuts need a card that has passed \
    `qedr-rs selftest`. Until then, a card gets those with stock's doorbells.";

/// The first is stock, which the others are compared with.
pub struct Contenders {
    pub names: Vec<String>,
    workers: Vec<Worker>,
}

impl Contenders {
    /// Stock, and ours in both modes.
    pub fn start(qedr_rs: &Path) -> Result<Self> {
        let mut all = Self::NONE;
        all.add("Stock", Command::new(qedr_rs), Role::of(Provider::Stock))?;
        all.add("Shortcuts", Command::new(qedr_rs), Role::of(Provider::Shortcuts))?;
        all.add("Stock's doorbells", Command::new(qedr_rs), Role::of(Provider::StockDoorbells))?;
        Ok(all)
    }

    pub const NONE: Self = Self { names: Vec::new(), workers: Vec::new() };

    pub fn add(&mut self, name: &str, qedr_rs: Command, role: Role) -> Result<()> {
        self.workers.push(Worker::start(qedr_rs, role, &[])?);
        self.names.push(name.into());
        Ok(())
    }

    /// Each one's answer. They take turns, so that they do not compete for the CPU.
    pub fn ask_in_turn<T: DeserializeOwned>(&mut self, question: Question) -> Result<Vec<T>> {
        self.workers.iter_mut().map(|worker| worker.ask(question)).collect()
    }

    /// For what does not depend on time, so that all can work at once.
    pub fn ask_together<T: DeserializeOwned + Send>(
        &mut self,
        question: Question,
    ) -> Result<Vec<T>> {
        thread::scope(|scope| {
            let workers = self.workers.iter_mut();
            let asked = Vec::from_iter(workers.map(|it| scope.spawn(move || it.ask(question))));
            asked.into_iter().map(|answer| answer.join().expect("no panic")).collect()
        })
    }

    /// Each one's typical answer, out of `samples` turns.
    pub fn measure(&mut self, question: Question, samples: u16) -> Result<Vec<f64>> {
        let turns = (0..samples).map(|_| self.ask_in_turn(question));
        Ok(typical(&turns.collect::<Result<Vec<_>>>()?))
    }
}

/// The first figure is its median over the turns. Each other is that times the median of its ratio
/// to the first in the same turn, so that a change in the machine's speed cancels out.
pub fn typical(turns: &[Vec<f64>]) -> Vec<f64> {
    let median_of = |figure: &dyn Fn(&Vec<f64>) -> f64| median(turns.iter().map(figure).collect());
    let first = median_of(&|turn| turn[0]);
    (0..turns[0].len()).map(|index| first * median_of(&|turn| turn[index] / turn[0])).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_slow_spell_or_a_preempted_sample_leaves_the_ratio_alone() {
        let turns = [[100., 50.], [100., 900.], [100., 50.], [160., 80.], [160., 80.]];
        assert_eq!(super::typical(&turns.map(Vec::from)), [100., 50.]);
    }
}
