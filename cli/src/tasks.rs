//! `qedr-rs helper`: what a helper process can be asked to do.

use anyhow::Result;

use crate::process::Ending;
use crate::{helper, nic, selftest};

#[derive(clap::Subcommand)]
pub enum Task {
    Survey,
    Selftest { job: String },
}

pub fn perform(task: Task) -> Result<Ending> {
    match task {
        Task::Survey => helper::answer(Ok(nic::survey())),
        Task::Selftest { job } => helper::answer(selftest::work(serde_json::from_str(&job)?)),
    }
}
