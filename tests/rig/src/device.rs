//! The provider's objects, built on ordinary memory that the caller plays the NIC in.

use std::mem::transmute;
use std::ops::Deref;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use arbitrary::Arbitrary;
use qedr_rs::counts;
use qedr_rs::counts::tally::Tally;
use qedr_rs::growth::{Demand, GrowingCq, KernelCq, Reservation};
use qedr_rs::hw::cq_ring::CqRing;
use qedr_rs::hw::doorbell::{Doorbell, Register, Word};
use qedr_rs::hw::pages::Pages;
use qedr_rs::hw::window::{DoorbellPage, Windows};
use qedr_rs::hw::work_ring::WorkRing;
use qedr_rs::os::error::Error;
use qedr_rs::os::heap::Shared;
use qedr_rs::os::lock::LockMode;
use qedr_rs::queue::cq::{CompletionQueue, CqSetup};
use qedr_rs::queue::pair::{Bindings, QueuePair, ReceiveSource};
use qedr_rs::queue::receive::ReceiveSetup;
use qedr_rs::queue::send::{DpmLimits, SendCaps, SendSetup};
use qedr_rs::queue::shared_receive::SharedReceiveQueue;
use qedr_rs::verbs::object::{Blank, Body, Object};
use qedr_rs::verbs::qp_state::QpState;
use qedr_rs::verbs::{batch, drafts, extended_poll, object, queues};
use rdma_core_sys::verbs::*;

pub const EDPM_LIMIT: u16 = 256;
pub const LDPM_LIMIT: u16 = 8192;
pub const CQ_ICID: u16 = 0x0c0d;

/// Half are the slack, and half the credits.
pub const SPARE_SLOTS: u32 = 16;

const WINDOW_BYTES: usize = 1024;
const FIRST_REGISTER: usize = 2048;

/// A range of memory that the provider owns.
#[derive(Clone, Copy)]
pub struct Memory {
    start: usize,
    pub length: usize,
}

impl Memory {
    fn of(pages: &Pages) -> Self {
        Self { start: pages.address() as usize, length: pages.bytes() }
    }

    fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset + length <= self.length);
        Self { start: self.start + offset, length }
    }

    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: a `Memory` is used only while the object that it came from lives, and the slice
        // only between calls to the provider.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.length) }
    }

    pub fn all(self) -> Vec<u8> {
        self.bytes().to_vec()
    }

    /// Reads as from a ring.
    pub fn read(self, offset: usize, length: usize) -> Vec<u8> {
        let offset = offset % self.length;
        let before_end = length.min(self.length - offset);
        [self.part(offset, before_end).bytes(), self.part(0, length - before_end).bytes()].concat()
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.part(offset, bytes.len()).pointer();
        // SAFETY: as in `bytes`, and `part` checked the range.
        unsafe { target.copy_from(bytes.as_ptr(), bytes.len()) };
    }

    /// What was stored since the last call, if anything. No doorbell is all zeros.
    pub fn take(self) -> Option<Vec<u8>> {
        let zeros = &[0; WINDOW_BYTES][..self.length];
        (self.bytes() != zeros).then(|| self.all()).inspect(|_| self.write(0, zeros))
    }
}

/// What a context would fix.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Settings {
    /// Whether open locks do without `membarrier`.
    pub fenced: bool,
    pub one_thread: bool,
    pub stock_doorbells: bool,
    pub no_edpm: bool,
    pub no_ldpm: bool,
    pub always_ack: bool,
    pub iwarp: bool,
}

impl Settings {
    fn lock_mode(self) -> LockMode {
        match self.one_thread {
            // SAFETY: a test that sets this makes its calls on each queue in turn.
            true => unsafe { LockMode::one_thread_at_a_time() },
            // Both kinds of fence get their turn.
            false if self.fenced => LockMode::any_thread(),
            false => LockMode::any_thread().extended(),
        }
    }

    pub fn has_edpm(self) -> bool {
        !self.no_edpm && !self.iwarp
    }

    pub fn max_inline(self) -> u16 {
        if self.iwarp { 128 } else { 256 }
    }
}

/// A doorbell, as the NIC and the kernel see it.
#[derive(Clone, Copy)]
pub struct Bell {
    pub register: Memory,
    pub record: Memory,
}

/// Each queue has a page to itself, so that no store hides another.
fn page() -> Shared<DoorbellPage> {
    DoorbellPage::new(Pages::zeroed(4096).unwrap(), 1).unwrap()
}

fn register<W: Word>(page: &Shared<DoorbellPage>, number: usize) -> (Register<W>, Memory) {
    let offset = FIRST_REGISTER + 8 * number;
    let memory = Memory::of(page.pages()).part(offset, size_of::<W>());
    (Register::new(page, offset as u32).unwrap(), memory)
}

fn doorbell<W: Word>(page: &Shared<DoorbellPage>, number: usize) -> (Doorbell<W>, Bell) {
    let (ours, register) = register(page, number);
    let pages = Pages::zeroed(8).unwrap();
    let record = Memory::of(&pages).part(0, size_of::<W>());
    (Doorbell::new(ours, Some(pages)).unwrap(), Bell { register, record })
}

/// A verbs object, destroyed on drop.
pub struct Owned<B: Destroy>(pub *mut B::Public);

/// What a verb does to an object's queues once the kernel has destroyed it.
pub trait Destroy: Body {
    fn destroy(self) {}
}

impl Destroy for queues::Cq {}

impl Destroy for queues::Qp {
    fn destroy(self) {
        if let queues::Queues::Pair(pair) = self.queues {
            pair.destroy();
        }
    }
}

impl Destroy for queues::Srq {
    fn destroy(self) {
        self.queue.destroy();
    }
}

// SAFETY: every verb is thread-safe, and a test that sets `Settings::one_thread` keeps its promise.
unsafe impl<B: Destroy> Send for Owned<B> {}
// SAFETY: the same verbs are all that `&Owned` allows.
unsafe impl<B: Destroy> Sync for Owned<B> {}

impl<B: Destroy> Owned<B> {
    pub fn body(&self) -> &B {
        // SAFETY: the object is live, and this is how an entry point receives it.
        unsafe { transmute::<*mut B::Public, Object<B>>(self.0) }.body()
    }
}

impl<B: Destroy> Drop for Owned<B> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its one owner.
        unsafe { transmute::<*mut B::Public, object::Owned<B>>(self.0).into_body() }.destroy();
    }
}

/// One of a CQ's rings, as the NIC sees it.
#[derive(Clone, Copy)]
pub struct CqMemory {
    pub ring: Memory,
    pub bell: Bell,
}

fn kernel_cq(settings: Settings, ring: CqRing, spare: u32) -> (KernelCq, CqMemory) {
    let (doorbell, bell) = doorbell(&page(), 0);
    let memory = CqMemory { ring: Memory::of(ring.pages()), bell };
    let setup = CqSetup {
        ring,
        spare: if settings.stock_doorbells { 0 } else { spare },
        icid: CQ_ICID,
        doorbell,
        has_channel: false,
        has_shortcuts: !settings.stock_doorbells,
        pollers: settings.lock_mode(),
        // There is one only if `QEDR_RS_STATS` is set.
        tally: Tally::for_cq(counts::process::device(&[0; _])),
    };
    (KernelCq::new(CompletionQueue::new(setup).unwrap(), 0), memory)
}

/// It derefs to its first ring.
pub struct Cq {
    pub object: Owned<queues::Cq>,
    first: CqMemory,
    settings: Settings,
}

impl Deref for Cq {
    type Target = CqMemory;

    fn deref(&self) -> &CqMemory {
        &self.first
    }
}

impl Cq {
    pub fn new(settings: Settings) -> Self {
        Self::with_spare(settings, SPARE_SLOTS)
    }

    pub fn with_spare(settings: Settings, spare: u32) -> Self {
        Self::with_ring(settings, CqRing::new(128).unwrap(), spare)
    }

    /// A CQ whose count of CQEs wraps within three laps, and that count. It has gone round an even
    /// number of times, so its ring is written as a new one's is.
    pub fn near_its_wrap(settings: Settings) -> (Self, u32) {
        // This does not divide the wrap, which so comes in the middle of a lap.
        let ring = CqRing::new(3072).unwrap();
        let laps = (u32::MAX / ring.slots() - 1) & !1;
        ring.set_head((0..laps).fold(ring.head(), |at, _| ring.advance(at, ring.slots())), false);
        let count = laps * ring.slots();
        (Self::with_ring(settings, ring, SPARE_SLOTS), count)
    }

    fn with_ring(settings: Settings, ring: CqRing, spare: u32) -> Self {
        let (ring, first) = kernel_cq(settings, ring, spare);
        let mut blank = Blank::<queues::Cq>::new().unwrap();
        extended_poll::install(blank.header());
        let (channel, pollers) = (std::ptr::null_mut(), settings.lock_mode());
        let later = queues::RingSettings { channel, vector: 0, pollers };
        let cq = queues::Cq::new(GrowingCq::new(ring).unwrap(), later, None);
        Self { object: Owned(blank.finish(cq)), first, settings }
    }

    fn reserve(&self, demand: Demand) -> Reservation {
        self.object.body().rings.reserve(demand).unwrap()
    }

    /// Of the newest ring.
    pub fn depth(&self) -> u32 {
        self.reserve(Demand::Own(0)).queue.depth()
    }

    /// Gives the new ring if it grew, or the errno.
    pub fn resize(&self, depth: u32, kernel_agrees: bool) -> Result<Option<CqMemory>, i32> {
        let mut added = None;
        let create = |depth| {
            kernel_agrees.then_some(()).ok_or(Error::OUT_OF_MEMORY)?;
            let ring = CqRing::new(depth + SPARE_SLOTS + 1).unwrap();
            let (ring, memory) = kernel_cq(self.settings, ring, SPARE_SLOTS);
            added = Some(memory);
            Ok(ring)
        };
        let show = |shown| assert!(shown >= depth);
        let outcome = self.object.body().rings.resize((depth, u32::MAX), create, show);
        outcome.map(|()| added).map_err(|error| error.errno)
    }

    /// What `ibv_create_qp` does to its CQs when the kernel refuses.
    pub fn fail_to_create_qp(&self, receive_cq: &Self) {
        let [send, receive] = [self, receive_cq].map(|cq| cq.reserve(Demand::Own(1)));
        Bindings::new(&send.queue, Some(&receive.queue)).unwrap();
    }
}

impl CqMemory {
    pub fn slots(&self) -> u32 {
        self.ring.length as u32 / 32
    }

    /// Writes the CQE that has `produced` before it, with the toggle of its lap.
    pub fn write(&self, produced: u32, mut cqe: [u8; 32]) {
        cqe[30] = cqe[30] & !1 | u8::from((produced / self.slots()).is_multiple_of(2));
        self.ring.write(32 * (produced % self.slots()) as usize, &cqe);
    }
}

pub struct Srq {
    pub object: Owned<queues::Srq>,
    pub ring: Memory,
    pub producers: Memory,
}

impl Srq {
    /// An XRC SRQ has a CQ and an id.
    pub fn new(settings: Settings, depth: u16, xrc: Option<(&Cq, u16)>) -> Self {
        let mut queue = SharedReceiveQueue::new(depth, settings.lock_mode()).unwrap();
        let reservation = xrc.map(|(cq, _)| cq.reserve(Demand::Own(depth.into())));
        if let Some((reservation, (_, id))) = reservation.as_ref().zip(xrc) {
            queue.complete_in(&reservation.queue, id).unwrap();
        }
        let (ring, producers) = queue.pages();
        let (ring, producers) = (Memory::of(ring), Memory::of(producers).part(0, 8));
        let srq = queues::Srq {
            queue,
            id: xrc.map_or(0, |xrc| xrc.1),
            limit: 0.into(),
            reservation,
            domain: None,
        };
        Self { object: Owned(Blank::new().unwrap().finish(srq)), ring, producers }
    }
}

#[derive(Clone, Copy)]
pub enum Receiver<'a> {
    Own(&'a Cq),
    Shared(&'a Cq, &'a Srq),
    /// The QP is an XRC sender.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// The SQ's icid too. The RQ's is its complement.
    pub number: u16,
    pub depth: u16,
    pub signal_all: bool,
}

pub struct Qp {
    pub object: Owned<queues::Qp>,
    pub handle: u64,
    state: AtomicU32,
    pub window: Memory,
    pub send_ring: Memory,
    pub send_bell: Bell,
    pub receive: Option<(Memory, Bell)>,
    pub second_receive_bell: Memory,
}

impl Qp {
    /// The QP starts in RTS.
    pub fn new(settings: Settings, spec: QpSpec, send_cq: &Cq, receiver: Receiver) -> Self {
        let own = Demand::Own(spec.depth.into());
        let (in_send_cq, in_receive_cq) = (
            send_cq.reserve(own),
            match receiver {
                Receiver::Own(cq) => Some(cq.reserve(own)),
                Receiver::Shared(cq, srq) => {
                    Some(cq.reserve(Demand::of_srq(&srq.object.body().queue)))
                }
                Receiver::None => None,
            },
        );
        let receive_cq = in_receive_cq.as_ref().map(|reservation| &reservation.queue);
        let bindings = Bindings::new(&in_send_cq.queue, receive_cq).unwrap();
        let (handle, page, depth) = (bindings.handle(), page(), spec.depth);
        let has_shortcuts = !settings.stock_doorbells;

        let (ring, (sq_doorbell, send_bell)) =
            (WorkRing::new(depth, 18).unwrap(), doorbell(&page, 0));
        let send_ring = Memory::of(ring.pages());
        let send = SendSetup {
            ring,
            depth,
            icid: spec.number,
            doorbell: sq_doorbell,
            windows: Windows::common(&page),
            caps: SendCaps {
                max_inline: settings.max_inline(),
                sq_sig_all: spec.signal_all,
                xrc: receive_cq.is_none(),
                atomics: true,
                immediates: !settings.iwarp,
                edpm_always_acks: settings.always_ack,
            },
            dpm: DpmLimits {
                edpm: settings.has_edpm().then_some(EDPM_LIMIT),
                ldpm: (!settings.no_ldpm).then_some(LDPM_LIMIT),
            },
            is_extended: true,
            tally: None,
        };

        let ((second, second_receive_bell), mut receive) = (register(&page, 2), None);
        let source = match receiver {
            Receiver::Own(_) => {
                let (ring, (doorbell, bell)) =
                    (WorkRing::new(depth, 4).unwrap(), doorbell(&page, 1));
                receive = Some((Memory::of(ring.pages()), bell));
                let (icid, second_doorbell) = (!spec.number, settings.iwarp.then_some(second));
                let setup =
                    ReceiveSetup { ring, depth, icid, doorbell, second_doorbell, has_shortcuts };
                ReceiveSource::Own(setup)
            }
            Receiver::Shared(_, srq) => ReceiveSource::Srq(&srq.object.body().queue),
            Receiver::None => ReceiveSource::None,
        };

        let pair = QueuePair::new(bindings, spec.number.into(), send, source, settings.lock_mode());
        let mut blank = Blank::<queues::Qp>::new().unwrap();
        batch::install(&mut blank.header().public);
        let object = Owned(blank.finish(queues::Qp {
            batch: Some(drafts::Batch::new(0, false).unwrap()),
            reservations: [Some(in_send_cq), in_receive_cq],
            ..queues::Qp::new(queues::Queues::Pair(pair.unwrap()), QpState::Iwarp)
        }));
        let window = Memory::of(page.pages()).part(0, WINDOW_BYTES);
        let qp = Self {
            object,
            handle,
            state: IBV_QPS_RESET.into(),
            window,
            send_ring,
            send_bell,
            receive,
            second_receive_bell,
        };
        qp.enter(IBV_QPS_RTS);
        qp
    }

    pub fn pair(&self) -> &QueuePair {
        self.object.body().pair().unwrap()
    }

    /// Takes the queues to `state`, through any states that lie between.
    pub fn enter(&self, state: ibv_qp_state) {
        let (from, pair) = (self.state.swap(state, Relaxed), self.pair());
        if state == IBV_QPS_RESET {
            let was_connected = matches!(from, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD);
            return pair.reset(was_connected, || Ok(())).unwrap();
        }
        if from == IBV_QPS_RESET {
            pair.restart().unwrap();
        }
        if from == IBV_QPS_INIT && state != IBV_QPS_INIT {
            pair.announce_receives().unwrap();
        }
        if from < IBV_QPS_RTS && state >= IBV_QPS_RTS {
            pair.open_sends().unwrap();
        }
    }

    /// A RESET of a connected QP that the kernel refuses, after `meanwhile`.
    pub fn fail_to_reset(&self, meanwhile: impl FnOnce()) {
        let kernel = || (meanwhile(), Err(Error::invalid("the kernel refused"))).1;
        self.pair().reset(true, kernel).unwrap_err();
    }
}
