//! The doorbell page: turns stores into doorbells and DPM bursts.

use qedr_emu_api::Violation;
use qedr_emu_api::config::{Quirk, Quirks};
use qedr_hsi::{
    DPM_WINDOW_STRIDE, DPM_WINDOW_WORDS, DbAggCmdSel, DbDpmType, DbRoceDpmData, DbRoceDpmParams,
    IWARP_POST_RQ_COMMAND, RdmaPwmVal16Data, RdmaPwmVal32Data,
};
use zerocopy::{FromBytes, transmute};

use crate::packet::{Kind, Opcode};

pub const SQ_OFFSET: u32 = 0x210;
pub const CQ_OFFSET: u32 = 0x260;
pub const ROCE_RQ_OFFSET: u32 = 0x2c8;
pub const IWARP_RQ_OFFSET: u32 = 0x2d8;
pub const IWARP_RQ2_OFFSET: u32 = 0x358;
const WORD: usize = 8;

/// What the doorbell block makes of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    Sq(RdmaPwmVal16Data),
    Rq(RdmaPwmVal16Data),
    /// iWARP's second RQ doorbell.
    Rq2(RdmaPwmVal16Data),
    Cq(RdmaPwmVal32Data),
    Burst(Burst),
    /// A burst that came to nothing. Its header still counts as a doorbell.
    Aborted(DbRoceDpmData),
    Violation(Violation),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Burst {
    pub window: u16,
    pub header: DbRoceDpmData,
    pub body: Vec<u8>,
}

/// One context's doorbell page.
#[derive(Debug)]
pub struct Page {
    iwarp: bool,
    windows: u16,
    decodes_only_window_0: bool,
    /// At most one in each window.
    unfinished: Vec<Burst>,
}

pub fn rq_offset(iwarp: bool) -> u32 {
    if iwarp { IWARP_RQ_OFFSET } else { ROCE_RQ_OFFSET }
}

impl Page {
    pub fn new(iwarp: bool, windows: u16) -> Self {
        Self { iwarp, windows, decodes_only_window_0: false, unfinished: Vec::new() }
    }

    #[must_use]
    pub fn with_quirks(self, quirks: &Quirks) -> Self {
        Self { decodes_only_window_0: quirks.has(Quirk::OneWindow), ..self }
    }

    /// Takes the bytes of one store instruction.
    pub fn store(&mut self, offset: u32, bytes: &[u8]) -> Vec<Signal> {
        let mut signals = Vec::new();
        let (window, start) =
            (offset / DPM_WINDOW_STRIDE as u32, offset as usize % DPM_WINDOW_STRIDE);
        let outcome = if start < DPM_WINDOW_WORDS * WORD {
            self.store_in_window(window, start, bytes, &mut signals)
        } else {
            self.store_in_register(offset, bytes, &mut signals)
        };
        signals.extend(outcome.err().map(Signal::Violation));
        signals
    }

    fn store_in_register(
        &mut self,
        offset: u32,
        bytes: &[u8],
        signals: &mut Vec<Signal>,
    ) -> Result<(), Violation> {
        fn whole<T: FromBytes>(offset: u32, bytes: &[u8]) -> Result<T, Violation> {
            let value = T::read_from_bytes(bytes).ok();
            value.filter(|_| offset.is_multiple_of(WORD as u32)).ok_or(Violation::TornDoorbell)
        }
        let signal = match offset - offset % WORD as u32 {
            SQ_OFFSET => {
                let doorbell: RdmaPwmVal16Data = whole(offset, bytes)?;
                self.abort(
                    |burst| burst.header.icid == doorbell.icid,
                    Violation::DpmInterrupted,
                    signals,
                );
                Signal::Sq(doorbell)
            }
            CQ_OFFSET => {
                let doorbell: RdmaPwmVal32Data = whole(offset, bytes)?;
                if ![DbAggCmdSel::SET, DbAggCmdSel::MAX].contains(&doorbell.params.agg_cmd()) {
                    return Err(Violation::MalformedDoorbell);
                }
                Signal::Cq(doorbell)
            }
            IWARP_RQ2_OFFSET if self.iwarp => {
                let doorbell: RdmaPwmVal16Data = whole(offset, bytes)?;
                if doorbell.value != IWARP_POST_RQ_COMMAND {
                    return Err(Violation::MalformedDoorbell);
                }
                Signal::Rq2(doorbell)
            }
            register if register == rq_offset(self.iwarp) => Signal::Rq(whole(offset, bytes)?),
            _ => return Err(Violation::UnknownRegister),
        };
        signals.push(signal);
        Ok(())
    }

    fn store_in_window(
        &mut self,
        window: u32,
        start: usize,
        bytes: &[u8],
        signals: &mut Vec<Signal>,
    ) -> Result<(), Violation> {
        let granted = u16::try_from(window).ok().filter(|window| *window < self.windows);
        let window = granted.ok_or(Violation::DpmBadWindow)?;
        if self.decodes_only_window_0 && window != 0 {
            return Ok(());
        }
        let (words, rest) = bytes.as_chunks::<WORD>();
        if !start.is_multiple_of(WORD) || !rest.is_empty() {
            return Err(Violation::TornDoorbell);
        }
        for (index, word) in (start / WORD..).zip(words) {
            match index {
                0 => self.begin(window, transmute!(*word), signals)?,
                _ => self.extend(window, index, word, signals)?,
            }
            if let Some(burst) = self.unfinished.extract_if(.., |burst| burst.is_whole()).next() {
                let is_sound = is_sound(burst.header.params);
                signals.push(if is_sound {
                    Signal::Burst(burst)
                } else {
                    Signal::Aborted(burst.header)
                });
            }
        }
        Ok(())
    }

    fn begin(
        &mut self,
        window: u16,
        header: DbRoceDpmData,
        signals: &mut Vec<Signal>,
    ) -> Result<(), Violation> {
        let clashes = |burst: &Burst| burst.window == window || burst.header.icid == header.icid;
        self.abort(clashes, Violation::DpmInterrupted, signals);
        let words = header.params.size() as usize;
        if !(1..=DPM_WINDOW_WORDS).contains(&words) {
            return Err(Violation::DpmBadHeader);
        }
        if !is_sound(header.params) {
            signals.push(Signal::Violation(Violation::DpmBadHeader));
        }
        self.unfinished.push(Burst { window, header, body: Vec::with_capacity(words * WORD) });
        Ok(())
    }

    fn extend(
        &mut self,
        window: u16,
        index: usize,
        word: &[u8; WORD],
        signals: &mut Vec<Signal>,
    ) -> Result<(), Violation> {
        let burst = self.unfinished.iter_mut().find(|burst| burst.window == window);
        let burst = burst.ok_or(Violation::DpmStrayWord)?;
        if burst.words() == index {
            burst.body.extend(word);
        } else {
            self.abort(|burst| burst.window == window, Violation::DpmStrayWord, signals);
        }
        Ok(())
    }

    fn abort(&mut self, which: impl Fn(&Burst) -> bool, why: Violation, signals: &mut Vec<Signal>) {
        for burst in self.unfinished.extract_if(.., |burst| which(burst)) {
            signals.extend([Signal::Violation(why), Signal::Aborted(burst.header)]);
        }
    }
}

impl Burst {
    pub fn is_edpm(&self) -> bool {
        self.header.params.dpm_type() == DbDpmType::ROCE
    }

    fn words(&self) -> usize {
        1 + self.body.len() / WORD
    }

    fn is_whole(&self) -> bool {
        self.words() == self.header.params.size() as usize
    }
}

/// Whether a header's fields are possible and agree with each other.
fn is_sound(params: DbRoceDpmParams) -> bool {
    const RESERVED: u32 = 1 << 27 | 1 << 31;
    let words = params.size();
    match params.dpm_type() {
        // A header, then whole elements: at least the two that every WQE has.
        DbDpmType::LEGACY => params.bits() == words && words >= 5 && words % 2 == 1,
        DbDpmType::ROCE => {
            let is_whole_message = |opcode: Opcode| {
                opcode.first && opcode.last && matches!(opcode.kind, Kind::Send | Kind::Write)
            };
            params.bits() & RESERVED == 0
                && words == 1 + params.wqe_size().div_ceil(WORD as u32)
                && Opcode::from_code(params.opcode().0).is_some_and(is_whole_message)
        }
        _ => false,
    }
}
