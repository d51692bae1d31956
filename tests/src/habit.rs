//! How programs signal and poll, and how far the NIC is behind them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    /// Each send finishes before the next, and one in 64 is signalled.
    SeldomSignalled,
    /// The same, but all are signalled.
    PolledLate,
    /// As the first, with three sends at once after every 30.
    Flurries,
    /// The NIC trails by 100, and one in 64 is signalled.
    Stream,
}

impl Habit {
    /// Of the SQ and of the CQ.
    pub const DEPTH: u32 = 256;
    /// Every habit polls after this many sends.
    pub const PERIOD: u64 = 64;

    /// The first send is number 1.
    pub fn is_signalled(self, number: u64) -> bool {
        self == Self::PolledLate || number.is_multiple_of(Self::PERIOD)
    }

    /// How many sends the NIC has finished between the post of `number` and the next.
    pub fn finished_after(self, number: u64) -> u64 {
        match self {
            Self::SeldomSignalled | Self::PolledLate => number,
            Self::Flurries => number - (number % 33).saturating_sub(30),
            Self::Stream => number.saturating_sub(100),
        }
    }
}
