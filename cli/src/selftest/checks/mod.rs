//! The checks, and the inference that each one tries. docs/differences.md has the evidence.

mod arming;
mod completions;
mod flush;
mod idle;
mod lane;
mod latency;
mod lists;
mod numbers;
mod opcodes;
mod queues;
mod regions;
mod threads;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::lane::Lane;
pub use self::latency::{Latency, PingPong, measure};
pub use self::numbers::QpNumbers;
pub use self::opcodes::{Cell, Doorbell, Opcode, Verdict};
use super::end::{End, Role};
use super::ports::Bursts;
use crate::settings::{DPM_OFF, STOCK_DOORBELLS, Setting};

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    PlainDoorbell,
    Ldpm,
    Edpm,
    ReceiveLists,
    SendLists,
    FullCq,
    ArmedCq,
    PolledArmedCq,
    SpentArming,
    Windows,
    ThreadDomains,
    LookAhead,
    AddedSignals,
    Recovery,
    SharedWindow,
    XrcInline,
    SrqLists,
    DestroyedQp,
    EarlyError,
    EarlyFlush,
    QpNumbers,
    QpReuse,
    QpHandles,
    ZeroBased,
    StaleBytes,
    Latency,
}

/// What a check that did not fail has to say.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// Why it could not be tried.
    pub obstacle: Option<String>,
    pub cells: Vec<Cell>,
    pub latencies: Vec<Latency>,
}

impl Check {
    /// What it does, and what must be true of the NIC for this provider to pass.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::PlainDoorbell => (
                "every opcode by plain doorbell",
                "the NIC reads our WQEs from the ring as it does stock's",
            ),
            Self::Ldpm => ("every opcode by LDPM", "the NIC takes our LDPM as it does stock's"),
            Self::Edpm => ("every opcode by EDPM", "the NIC takes our EDPM as it does stock's"),
            Self::ReceiveLists => {
                ("lists of receives", "one RQ doorbell announces a whole list of receives")
            }
            Self::SendLists => (
                "lists of sends",
                "a list's first send may be a burst, and one plain doorbell announces all the others",
            ),
            Self::FullCq => (
                "a full CQ, polled one entry at a time",
                "a CQ does not overflow while its extra slots cover a stale consumer count",
            ),
            Self::ArmedCq => (
                "a CQ armed after polls that rang no doorbell",
                "an unarmed CQ uses its consumer count only to detect overflow",
            ),
            Self::PolledArmedCq => (
                "a CQ that is polled between its arming and its event",
                "an armed CQ has the count that makes it fire, so a poll need ring no doorbell",
            ),
            Self::SpentArming => (
                "a CQ armed once, and polled for more than a ring with the event unread",
                "an arming is spent once a request that was posted after it has completed",
            ),
            Self::Windows => (
                "threads that burst at once, in their own windows",
                "DPM window N starts at byte N × 1,024, and windows work at the same time",
            ),
            Self::ThreadDomains => (
                "thread domains that burst at once",
                "each DPM window that the kernel reports works as window 0 does",
            ),
            Self::LookAhead => (
                "bursts after CQEs that nobody has polled",
                "a CQE shows that its SQ is idle even before the CQ doorbell consumes it",
            ),
            Self::AddedSignals => (
                "unsignalled sends, with added signals",
                "the NIC takes an added signal as any other, and its CQE shows that the SQ is idle",
            ),
            Self::Recovery => (
                "a flood of bursts on many QPs",
                "the recovery record brings back a dropped burst, and a repeated count is harmless",
            ),
            Self::SharedWindow => (
                "threads that compete for one window",
                "a plain doorbell does not disturb another QP's burst",
            ),
            Self::XrcInline => {
                ("inline sends on an XRC QP", "the NIC reads an XRC QP's inline data from the ring")
            }
            Self::SrqLists => (
                "lists of receives on an SRQ",
                "one store of an SRQ's producer counts announces a whole list",
            ),
            Self::DestroyedQp => (
                "QPs destroyed or reset with CQEs waiting",
                "consuming a dead QP's CQEs gives their room back, as a poll would",
            ),
            Self::EarlyError => (
                "QPs moved to ERR before they are ready to send",
                "a QP can be taken to RTS as its own peer, and then to ERR, with no harm to others",
            ),
            Self::EarlyFlush => (
                "the requests of QPs moved to ERR before they are ready to send",
                "a QP that is taken to RTS as its own peer, and then to ERR, is flushed as any other",
            ),
            Self::QpNumbers => (
                "QPs destroyed unused",
                "the kernel frees the number of a QP in INIT, and of an XRC sender that reached RTS",
            ),
            Self::QpReuse => (
                "QPs reset and connected again",
                "a QP works again after ERR and RESET, with a number that it kept or took back",
            ),
            Self::ZeroBased => {
                ("a zero-based region", "a region whose iova is 0 is addressed by offset")
            }
            Self::QpHandles => (
                "QPs that share a CQ and replace each other",
                "the firmware only copies a QP's handle into its CQEs",
            ),
            Self::StaleBytes => (
                "mixed opcodes, over laps of one ring",
                "the NIC accepts zero in the bytes that stock leaves stale",
            ),
            Self::Latency => ("latency", "bursts work back to back in both directions"),
        }
    }

    /// Whether a card has to pass it before it gets the shortcuts, as it alone tries one of them.
    pub fn tries_a_shortcut(self) -> bool {
        use Check::*;
        matches!(self, LookAhead | AddedSignals | ReceiveLists | Windows | ThreadDomains)
            || matches!(self, FullCq | ArmedCq | PolledArmedCq | SpentArming)
    }

    /// What stock's run of this check leaves out, because stock cannot do it.
    pub fn beyond_stock(self) -> Option<&'static str> {
        Some(match self {
            Self::Windows | Self::ThreadDomains | Self::SharedWindow => {
                "keep the bursts of several threads apart"
            }
            Self::XrcInline => "send inline data on an idle XRC QP",
            Self::DestroyedQp => "drop the CQEs of a QP that is gone",
            Self::EarlyError | Self::EarlyFlush => "flush a QP that was never connected",
            Self::QpNumbers => "give back the number of an unused QP",
            Self::QpReuse => "reset a QP and keep its number",
            Self::ZeroBased => "register a zero-based region",
            _ => return None,
        })
    }

    /// Whether a failure here takes nothing from a program that works on stock.
    pub fn is_new_ability(self) -> bool {
        matches!(self, Self::XrcInline | Self::EarlyFlush | Self::QpNumbers | Self::ZeroBased)
    }

    /// Whether the provider's counts show that it took the shortcut under test. These two checks
    /// would also pass if it had rung the plain doorbell throughout.
    pub fn is_borne_out_by(self, counts: Option<&Value>) -> bool {
        let count = |key: &str| counts.and_then(|counts| counts[key].as_u64()).unwrap_or(0);
        let bursts = count("edpm") + count("ldpm");
        // The first send of each round is a burst without any shortcut.
        let rounds = (bursts + count("sq_doorbells")) / idle::COUNT as u64;
        match self {
            Self::LookAhead => bursts > rounds,
            Self::AddedSignals => bursts > rounds && count("signals_added") > 0,
            _ => true,
        }
    }

    /// The setting that puts our provider in the situation to be checked.
    pub fn setting(self) -> Option<Setting> {
        match self {
            Self::PlainDoorbell => Some(DPM_OFF),
            // Which leaves one window.
            Self::SharedWindow => Some(STOCK_DOORBELLS),
            _ => None,
        }
    }

    /// How many waits for the NIC may end in vain, because it goes on after a failure.
    pub fn most_timeouts(self) -> u32 {
        if matches!(self, Self::PlainDoorbell | Self::Ldpm | Self::Edpm) { 8 } else { 1 }
    }

    /// Runs one end. With `expects_bursts`, a request that is meant to be a burst has to be one.
    pub fn run(self, end: &End, expects_bursts: bool) -> Result<Findings> {
        let mut findings = Findings { obstacle: self.obstacle(end), ..Findings::default() };
        if findings.obstacle.is_some() {
            return Ok(findings);
        }
        let both_ways = |check: fn(&End, Role) -> _| end.both_ways(|role| check(end, role));
        let opcodes = |doorbell| opcodes::every(end, doorbell, expects_bursts);
        match self {
            Self::PlainDoorbell => findings.cells = opcodes(Doorbell::Plain)?,
            Self::Ldpm => findings.cells = opcodes(Doorbell::Ldpm)?,
            Self::Edpm => findings.cells = opcodes(Doorbell::Edpm)?,
            Self::ReceiveLists => both_ways(lists::receives)?,
            Self::SendLists => both_ways(lists::sends)?,
            Self::FullCq => both_ways(completions::full)?,
            Self::ArmedCq => both_ways(completions::armed)?,
            Self::PolledArmedCq => both_ways(arming::polled_while_armed)?,
            Self::SpentArming => both_ways(arming::spent)?,
            Self::Windows => both_ways(threads::in_windows)?,
            Self::ThreadDomains => both_ways(threads::in_domains)?,
            Self::LookAhead => both_ways(idle::look_ahead)?,
            Self::AddedSignals => both_ways(idle::added_signals)?,
            Self::Recovery => both_ways(queues::recovery)?,
            Self::SharedWindow => both_ways(threads::in_one_window)?,
            Self::XrcInline => both_ways(queues::xrc_inline)?,
            Self::SrqLists => both_ways(lists::shared_receives)?,
            Self::DestroyedQp => both_ways(completions::destroyed_qp)?,
            Self::EarlyError => flush::without_requests(end)?,
            Self::EarlyFlush => flush::with_requests(end)?,
            Self::QpNumbers => numbers::given_back(end)?,
            Self::QpReuse => both_ways(numbers::reuse)?,
            Self::ZeroBased => both_ways(regions::zero_based)?,
            Self::QpHandles => both_ways(queues::handles)?,
            Self::StaleBytes => opcodes::mixed(end)?,
            Self::Latency => findings.latencies = latency::check(end)?,
        }
        Ok(findings)
    }

    /// The same at both ends.
    fn obstacle(self, end: &End) -> Option<String> {
        use Check::*;
        let under_test = || end.ports().into_iter().filter(|port| port.fastlinq);
        let Bursts { edpm: has_edpm, ldpm: has_ldpm } = end.bursts();
        let has_windows = under_test().all(|port| port.nic.dpm_windows > Some(1));
        let needs_bursts = matches!(
            self,
            Ldpm | Edpm | Windows | ThreadDomains | LookAhead | AddedSignals | SharedWindow
        );
        let reason = match self {
            _ if needs_bursts && under_test().any(|port| port.dpm_off) => "QEDR_RS_DPM is off",
            Ldpm if !has_ldpm => "the kernel does not offer it",
            Edpm if end.is_loopback() => {
                "it does not work in loopback, so use two ports or two hosts"
            }
            Edpm if !has_edpm => "the kernel does not offer it",
            _ if needs_bursts && !has_ldpm && !has_edpm => "this link has no DPM",
            Windows | ThreadDomains if !has_windows => "the kernel offers one DPM window",
            XrcInline if !(end.ours.has_xrc && end.theirs.has_xrc) => "a device has no XRC",
            _ => return None,
        };
        Some(reason.into())
    }
}

/// One SEND each way, which shows whether the link works at all.
pub fn probe(end: &End) -> Result<()> {
    end.both_ways(|role| {
        let lane = Lane::new(end, 0, 1)?;
        if role == Role::Receiver {
            lane.post_receives(0..1)?;
        }
        end.peer.meet()?;
        if role == Role::Sender {
            lane.qp.post_send(&[lane.registered_send(0)])?;
        }
        end.peer.agree(lane.expect(end, role, 0..1))
    })
}
