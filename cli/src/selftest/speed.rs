//! Whether bursts, and this provider, make a SEND faster on this link.
//!
//! Each round times every case once, so that a drift in the clock or the load affects them alike.
//! One case counts as faster than another only if every one of its rounds was.

use anyhow::Result;
use serde::Serialize;

use super::checks::PingPong;
use super::ports::Bursts;
use crate::provider::Provider;
use crate::settings::{DPM_OFF, Setting};

pub const MESSAGE_BYTES: usize = 64;
/// If two cases are equally fast, one of them wins all seven rounds in one test of 1,716.
const ROUNDS: usize = 7;
/// Times on the NIC model mean nothing, so it only has to try the code.
const ROUNDS_ON_MODEL: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Case {
    #[strum(to_string = "inline, plain doorbell")]
    PlainInline,
    #[strum(to_string = "inline, EDPM")]
    Edpm,
    #[strum(to_string = "not inline, plain doorbell")]
    PlainRegistered,
    #[strum(to_string = "not inline, LDPM")]
    Ldpm,
    #[strum(to_string = "1 in 64 signalled, stock")]
    SeldomSignalledStock,
    #[strum(to_string = "1 in 64 signalled, qedr-rs")]
    SeldomSignalled,
}

/// A provider and its settings are chosen for a whole process, so a round takes three.
const PROCESSES: [(Provider, &[Setting], &[Case]); 3] = [
    (Provider::Ours, &[DPM_OFF], &[Case::PlainInline, Case::PlainRegistered]),
    (Provider::Ours, &[], &[Case::Edpm, Case::Ldpm, Case::SeldomSignalled]),
    (Provider::Stock, &[], &[Case::SeldomSignalledStock]),
];

/// Each case that ought to be the faster, with the one that it ought to beat.
const RIVALS: [(Case, Case); 3] = [
    (Case::Edpm, Case::PlainInline),
    (Case::Ldpm, Case::PlainRegistered),
    (Case::SeldomSignalled, Case::SeldomSignalledStock),
];

#[derive(Serialize)]
pub struct Speed {
    pub rounds: usize,
    pub timings: Vec<Timing>,
    /// There are none on the NIC model.
    pub comparisons: Vec<Comparison>,
}

/// Half a round trip. Each round gives its median, and these describe those.
#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    pub case: Case,
    pub median_us: f64,
    pub least_us: f64,
    pub most_us: f64,
}

#[derive(Serialize)]
pub struct Comparison {
    pub case: Case,
    pub against: Case,
    pub result: Difference,
    /// Between the medians. It is negative for a loss.
    pub saved_us: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Faster,
    WithinNoise,
    Slower,
}

/// A failure that is the NIC's or the provider's. Any other error ends the self-test.
type Tried<T> = Result<Result<T, String>>;

impl Speed {
    /// `time` runs one process, and gives a median for each ping-pong. Only a failure of our own
    /// provider is one here: if stock fails, its times are left out.
    pub fn measure(
        bursts: Bursts,
        is_emulated: bool,
        mut stock_works: bool,
        time: impl Fn(Provider, &[Setting], Vec<PingPong>) -> Tried<Vec<f64>>,
    ) -> Tried<Self> {
        let rounds = if is_emulated { ROUNDS_ON_MODEL } else { ROUNDS };
        let mut samples = Vec::new();
        for round in 0..rounds {
            // Each round starts with another process, so that none always runs first.
            let processes = PROCESSES.into_iter().cycle().skip(round).take(PROCESSES.len());
            for (provider, settings, cases) in processes {
                if provider == Provider::Stock && !stock_works {
                    continue;
                }
                let cases = cases.iter().copied().filter(|case| case.is_possible(bursts));
                let ping_pongs = cases.clone().map(|case| case.ping_pong(bursts)).collect();
                match time(provider, settings, ping_pongs)? {
                    Ok(medians) => samples.extend(cases.zip(medians)),
                    Err(_) if provider == Provider::Stock => stock_works = false,
                    Err(reason) => return Ok(Err(reason)),
                }
            }
        }
        let timing = |case| Timing::of(case, &samples, rounds);
        let pairs = RIVALS.map(|(case, against)| (timing(case), timing(against)));
        let compared = pairs.into_iter().filter(|_| !is_emulated);
        Ok(Ok(Self {
            rounds,
            timings: pairs.into_iter().flat_map(|(ours, rival)| [rival, ours]).flatten().collect(),
            comparisons: compared.filter_map(|(ours, rival)| Some(ours?.against(rival?))).collect(),
        }))
    }
}

impl Case {
    fn is_possible(self, bursts: Bursts) -> bool {
        match self {
            Self::Edpm => bursts.edpm,
            Self::Ldpm => bursts.ldpm,
            _ => true,
        }
    }

    fn ping_pong(self, bursts: Bursts) -> PingPong {
        match self {
            Self::PlainInline | Self::Edpm => PingPong::signalled(MESSAGE_BYTES, true),
            Self::PlainRegistered | Self::Ldpm => PingPong::signalled(MESSAGE_BYTES, false),
            Self::SeldomSignalled | Self::SeldomSignalledStock => {
                PingPong::seldom_signalled(MESSAGE_BYTES, bursts)
            }
        }
    }
}

impl Timing {
    /// `None` unless the case was timed in every round.
    fn of(case: Case, samples: &[(Case, f64)], rounds: usize) -> Option<Self> {
        let own = samples.iter().filter(|(timed, _)| *timed == case);
        let mut times = Vec::from_iter(own.map(|(_, time)| *time));
        times.sort_by(f64::total_cmp);
        let most_us = *times.get(rounds - 1)?;
        Some(Self { case, median_us: times[rounds / 2], least_us: times[0], most_us })
    }

    fn against(self, rival: Self) -> Comparison {
        let result = if self.most_us < rival.least_us {
            Difference::Faster
        } else if self.least_us > rival.most_us {
            Difference::Slower
        } else {
            Difference::WithinNoise
        };
        let saved_us = rival.median_us - self.median_us;
        Comparison { case: self.case, against: rival.case, result, saved_us }
    }
}

impl Comparison {
    pub fn in_words(&self) -> String {
        let (subject, rival) = match self.case {
            Case::Edpm => ("EDPM", "the plain doorbell"),
            Case::Ldpm => ("LDPM", "the plain doorbell"),
            _ => ("With one send in 64 signalled, qedr-rs", "stock"),
        };
        let amount = self.saved_us.abs();
        let finding = match self.result {
            Difference::Faster => format!("{subject} is {amount:.2} µs faster than {rival}."),
            Difference::Slower => format!("{subject} is {amount:.2} µs slower than {rival}."),
            Difference::WithinNoise => {
                format!("{subject} differs from {rival} by no more than the noise.")
            }
        };
        let is_suspect = self.case == Case::Edpm && self.result != Difference::Faster;
        finding + if is_suspect { " The NIC may be aborting bursts." } else { "" }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const BOTH: Bursts = Bursts { edpm: true, ldpm: true };

    /// On a card where each process's times are those given, plus `noise` in every other round.
    fn measure(is_emulated: bool, [plain, bursts, stock]: [f64; 3], noise: f64) -> Speed {
        let calls = RefCell::new(0);
        let time = |provider, settings: &[Setting], ping_pongs: Vec<_>| {
            let round = calls.replace_with(|calls| *calls + 1) / PROCESSES.len();
            let time = match provider {
                Provider::Stock => stock,
                Provider::Ours if settings.is_empty() => bursts,
                Provider::Ours => plain,
            };
            Ok(Ok(vec![time + noise * (round % 2) as f64; ping_pongs.len()]))
        };
        Speed::measure(BOTH, is_emulated, true, time).unwrap().unwrap()
    }

    fn words(speed: &Speed) -> Vec<String> {
        speed.comparisons.iter().map(Comparison::in_words).collect()
    }

    #[test]
    fn a_difference_beyond_the_spread_is_a_gain() {
        let expected = [
            "EDPM is 1.00 µs faster than the plain doorbell.",
            "LDPM is 1.00 µs faster than the plain doorbell.",
            "With one send in 64 signalled, qedr-rs is 0.75 µs faster than stock.",
        ];
        assert_eq!(words(&measure(false, [5.0, 4.0, 4.75], 0.5)), expected);
    }

    #[test]
    fn a_difference_within_the_spread_is_none() {
        let speed = measure(false, [5.0, 4.0, 4.75], 1.0);
        assert!(speed.comparisons.iter().all(|it| it.result == Difference::WithinNoise));
        assert!(words(&speed)[0].ends_with("the noise. The NIC may be aborting bursts."));
        assert!(!words(&speed)[1].contains("aborting"));
        let Timing { median_us, least_us, most_us, .. } = speed.timings[1];
        assert_eq!([median_us, least_us, most_us], [4.0, 4.0, 5.0]);
    }

    #[test]
    fn a_loss_is_called_one() {
        let words = words(&measure(false, [5.0, 5.5, 5.0], 0.1));
        assert!(words[0].contains("0.50 µs slower") && words[0].contains("aborting"), "{words:?}");
        assert!(words[2].ends_with("0.50 µs slower than stock."), "{words:?}");
    }

    #[test]
    fn the_model_gives_times_and_no_conclusion() {
        let speed = measure(true, [5.0, 1.0, 5.0], 0.0);
        assert_eq!((speed.timings.len(), speed.comparisons.len()), (6, 0));
    }

    #[test]
    fn the_providers_take_turns_and_only_our_failure_counts() {
        let run = |failing: Option<Provider>| {
            let order = RefCell::new(Vec::new());
            let time = |provider, _: &[Setting], ping_pongs: Vec<_>| {
                order.borrow_mut().push(provider);
                let fails = failing == Some(provider) && order.borrow().len() > 3;
                Ok(if fails { Err("stalled".into()) } else { Ok(vec![1.0; ping_pongs.len()]) })
            };
            (Speed::measure(BOTH, false, true, time).unwrap(), order.into_inner())
        };
        let stock_s_turn = |round: &[_]| round.iter().position(|it| *it == Provider::Stock);
        let turns = Vec::from_iter(run(None).1.chunks(3).map(stock_s_turn));
        assert_eq!(turns, [2, 1, 0, 2, 1, 0, 2].map(Some));
        assert_eq!(run(Some(Provider::Stock)).0.unwrap().comparisons.len(), 2);
        assert_eq!(run(Some(Provider::Ours)).0.err().as_deref(), Some("stalled"));
    }
}
