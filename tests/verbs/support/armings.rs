//! No source says whether a CQ that is armed over an unpolled CQE fires again, so the tests of
//! wake-ups run on a NIC of each kind.

use qedr_tests::{Emulated, Provider};

pub trait WakeUps {
    /// As [`Emulated::test`], once without `--level-arming` and once with it.
    fn test_wake_ups(&self, body: impl Fn());
}

impl WakeUps for Emulated {
    #[track_caller]
    fn test_wake_ups(&self, body: impl Fn()) {
        self.test(&body);
        self.clone().flags(["--level-arming"]).test(&body);
    }
}

/// As [`super::on_both`], on a NIC of each kind.
#[track_caller]
pub fn wake_ups_on_both(body: impl Fn()) {
    for provider in Provider::BOTH {
        super::on(provider).test_wake_ups(&body);
    }
}
