//! The provider's objects, built on ordinary memory that the caller plays the NIC in.

use std::sync::Arc;

use arbitrary::Arbitrary;
use qedr_rs::dma::shuffle::Vector;
use qedr_rs::dma::{CqRing, Pages};
use qedr_rs::ffi::data;
use qedr_rs::ffi::object::{Blank, Body};
use qedr_rs::mmio::{Doorbell, DoorbellPage, Record, Register, Windows, Word};
use qedr_rs::queue::completion::{CompletionQueue, SLACK};
use qedr_rs::queue::pair::{Binding, QueuePair};
use qedr_rs::queue::receive::{ReceiveQueue, ReceiveSetup};
use qedr_rs::queue::request::Rules;
use qedr_rs::queue::send::{DpmOffer, SendQueue, SendSetup};
use qedr_rs::queue::shared_receive::SharedReceiveQueue;
use qedr_rs::sync::Sharing;
use rdma_core_sys::verbs::*;

pub const EDPM_LIMIT: u16 = 256;
pub const LDPM_LIMIT: u16 = 8192;
pub const CQ_ICID: u16 = 0x0c0d;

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

    fn pointer(self) -> *mut u8 {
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
    pub portable: bool,
    pub one_thread: bool,
    pub stock_doorbells: bool,
    pub no_edpm: bool,
    pub no_ldpm: bool,
    pub always_ack: bool,
    pub iwarp: bool,
}

impl Settings {
    fn sharing(self) -> Sharing {
        Sharing::new(!self.one_thread)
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
fn page() -> Arc<DoorbellPage> {
    DoorbellPage::new(Pages::zeroed(4096).unwrap(), 1)
}

fn register<W: Word>(page: &Arc<DoorbellPage>, number: usize) -> (Register<W>, Memory) {
    let offset = FIRST_REGISTER + 8 * number;
    let memory = Memory::of(page.pages()).part(offset, size_of::<W>());
    (Register::new(page, offset as u32).unwrap(), memory)
}

fn doorbell<W: Word>(page: &Arc<DoorbellPage>, number: usize) -> (Doorbell<W>, Bell) {
    let (ours, register) = register(page, number);
    let pages = Pages::zeroed(8).unwrap();
    let record = Memory::of(&pages).part(0, size_of::<W>());
    (Doorbell::new(ours, Record::Mapped(pages)), Bell { register, record })
}

/// A verbs object, destroyed on drop.
pub struct Owned<B: Body>(pub *mut B::Public);

// SAFETY: every verb is thread-safe, and `Settings::one_thread` is not used with threads.
unsafe impl<B: Body> Send for Owned<B> {}
// SAFETY: as above.
unsafe impl<B: Body> Sync for Owned<B> {}

impl<B: Body> Owned<B> {
    pub fn body(&self) -> &B {
        // SAFETY: the object is live.
        unsafe { B::of(self.0) }
    }
}

impl<B: Body> Drop for Owned<B> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its one owner.
        unsafe { B::destroy(self.0) };
    }
}

pub struct Cq {
    pub object: Owned<data::Cq>,
    pub ring: Memory,
    pub bell: Bell,
}

impl Cq {
    pub fn new(settings: Settings) -> Self {
        let (ring, (doorbell, bell)) = (CqRing::new(128).unwrap(), doorbell(&page(), 0));
        let memory = Memory::of(ring.pages());
        let slack = if settings.stock_doorbells { 0 } else { SLACK };
        let queue = Arc::new(CompletionQueue::new(ring, slack, CQ_ICID, doorbell));
        let cq = data::Cq::finish(Blank::new().unwrap(), queue, settings.sharing(), None);
        Self { object: Owned(cq), ring: memory, bell }
    }

    pub fn queue(&self) -> &Arc<CompletionQueue> {
        &self.object.body().queue
    }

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
    pub object: Owned<data::Srq>,
    pub ring: Memory,
    pub producers: Memory,
}

impl Srq {
    /// An XRC SRQ has a CQ and an id.
    pub fn new(settings: Settings, depth: u16, xrc: Option<(&Cq, u16)>) -> Self {
        let mut queue = SharedReceiveQueue::new(depth).unwrap();
        if let Some((cq, id)) = xrc {
            queue.complete_in(cq.queue(), id).unwrap();
        }
        let ring = Memory::of(queue.ring_pages());
        let producers = Memory::of(queue.producer_pages()).part(0, 8);
        let srq = data::Srq::new(queue, xrc.map_or(0, |xrc| xrc.1), settings.sharing(), None);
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
    pub object: Owned<data::Qp>,
    pub handle: u64,
    pub window: Memory,
    pub send_ring: Memory,
    pub send_bell: Bell,
    pub receive: Option<(Memory, Bell)>,
    pub second_receive_bell: Memory,
}

impl Qp {
    /// The QP starts in RTS.
    pub fn new(settings: Settings, spec: QpSpec, send_cq: &Cq, receiver: Receiver) -> Self {
        let (receive_cq, srq) = match receiver {
            Receiver::Own(cq) => (Some(cq.queue()), None),
            Receiver::Shared(cq, srq) => (Some(cq.queue()), Some(&srq.object.body().queue)),
            Receiver::None => (None, None),
        };
        let binding = Binding::new(send_cq.queue(), receive_cq, srq).unwrap();
        let (handle, page, depth, qp_num) =
            (binding.handle(), page(), spec.depth, spec.number.into());

        let (ring, (sq_doorbell, send_bell)) =
            (SendQueue::ring(depth).unwrap(), doorbell(&page, 0));
        let send_ring = Memory::of(ring.pages());
        let send = SendQueue::new(SendSetup {
            ring,
            depth,
            qp_num,
            icid: spec.number,
            doorbell: sq_doorbell,
            windows: Windows::new(&page, None),
            rules: Rules {
                max_inline: settings.max_inline(),
                signal_all: spec.signal_all,
                xrc: receive_cq.is_none(),
                atomics: true,
                immediates: !settings.iwarp,
            },
            dpm: DpmOffer {
                edpm_limit: settings.has_edpm().then_some(EDPM_LIMIT),
                ldpm_limit: (!settings.no_ldpm).then_some(LDPM_LIMIT),
                always_ack: settings.always_ack,
            },
            stock_doorbells: settings.stock_doorbells,
        });

        let (second, second_receive_bell) = register(&page, 2);
        let (queue, receive) = matches!(receiver, Receiver::Own(_))
            .then(|| {
                let (ring, (doorbell, bell)) =
                    (ReceiveQueue::ring(depth).unwrap(), doorbell(&page, 1));
                let (memory, icid) = (Memory::of(ring.pages()), !spec.number);
                let second_doorbell = settings.iwarp.then_some(second);
                let setup = ReceiveSetup { ring, depth, qp_num, icid, doorbell, second_doorbell };
                (ReceiveQueue::new(setup).unwrap(), (memory, bell))
            })
            .unzip();

        let pair = QueuePair::new(binding, send.unwrap(), queue).unwrap();
        pair.enter(IBV_QPS_RTS);
        let options = data::QpOptions {
            sharing: settings.sharing(),
            vector: (!settings.portable).then(|| Vector::detect().expect("a CPU with SSSE3")),
            stock_doorbells: settings.stock_doorbells,
            capacity: ibv_qp_cap::default(),
            domain: None,
        };
        let object = Owned(data::Qp::finish(Blank::new().unwrap(), Some(pair), options));
        let window = Memory::of(page.pages()).part(0, WINDOW_BYTES);
        Self { object, handle, window, send_ring, send_bell, receive, second_receive_bell }
    }

    pub fn pair(&self) -> &QueuePair {
        self.object.body().pair.as_ref().unwrap()
    }
}
