//! What the results on a link mean for the owner of the card.

use clap::ValueEnum;
use serde::Serialize;

use super::checks::Check;
use super::report::{CheckReport, FirstSend, Status};
use crate::settings::STOCK_DOORBELLS;

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    /// Every check ran, none failed, and every shortcut was tried. Only this earns a pass.
    Passed,
    /// Nothing failed, but a check was left out or a shortcut could not be tried.
    Incomplete,
    /// Neither provider could send.
    NoLink,
    /// Each failure went away with stock's doorbells.
    ShortcutsFailed,
    /// We failed at something that stock fails at too, or cannot do.
    NoWorseThanStock,
    /// We failed with stock's doorbells, where stock passed.
    WorseThanStock,
}

impl Conclusion {
    pub fn of_link(first_send: &FirstSend, checks: &[CheckReport], has_shortcuts: bool) -> Self {
        if first_send.ours.has_failed() {
            return if first_send.stock.has_passed() { Self::WorseThanStock } else { Self::NoLink };
        }
        let has_all = checks.len() == Check::value_variants().len();
        let at_best = if has_all && has_shortcuts { Self::Passed } else { Self::Incomplete };
        checks.iter().map(Self::of_check).fold(at_best, Self::max)
    }

    fn of_check(check: &CheckReport) -> Self {
        match check.ours.status {
            Status::NotTried { .. } if check.name.tries_a_shortcut() => Self::Incomplete,
            Status::Passed | Status::NotTried { .. } => Self::Passed,
            Status::Failed { .. } if check.avoided_by == Some(STOCK_DOORBELLS.to_string()) => {
                Self::ShortcutsFailed
            }
            Status::Failed { .. } if check.stock.has_passed() && !check.name.is_new_ability() => {
                Self::WorseThanStock
            }
            Status::Failed { .. } => Self::NoWorseThanStock,
        }
    }

    pub fn is_failure(self) -> bool {
        self > Self::Incomplete
    }
}
