//! For the unit tests: a connected QP and its CQ on plain memory, with the test playing the NIC.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use qedr_hsi::*;
use rdma_core_sys::verbs::{IBV_SEND_SIGNALED, ibv_wc_status};

use crate::hw::cq_ring::CqRing;
use crate::hw::doorbell::{Doorbell, Register};
use crate::hw::pages::Pages;
use crate::hw::window::{DoorbellPage, Windows};
use crate::hw::work_ring::WorkRing;
use crate::os::error::Refusal;
use crate::os::heap::Shared;
use crate::os::lock::{Guard, LockMode, Patience};
use crate::queue::cq::{CompletionQueue, CqSetup};
use crate::queue::inline::InlineData;
use crate::queue::pair::{Bindings, QueuePair, ReceiveSource};
use crate::queue::request::{Operation, Payload, Request};
use crate::queue::send::{DpmLimits, SendCaps, SendQueue, SendSetup};

pub const CAPS: SendCaps = SendCaps {
    max_inline: 256,
    sq_sig_all: false,
    xrc: false,
    atomics: true,
    immediates: true,
    edpm_always_acks: false,
};

const SQ_REGISTER: u32 = 2048;
const CQ_REGISTER: u32 = 2056;

pub fn inline_send(wr_id: u64, data: &[u8]) -> Request<'_> {
    let (operation, payload) = (Operation::default(), Payload::Inline(InlineData::new(data)));
    Request { wr_id, operation, payload, flags: IBV_SEND_SIGNALED, remote_srq: 0 }
}

pub fn unsignaled(request: Request) -> Request {
    Request { flags: 0, ..request }
}

/// The last thing that the NIC was told of the SQ.
#[derive(Debug, PartialEq, Eq)]
pub enum Rung {
    Burst { index: u16 },
    Doorbell { index: u16 },
}

pub struct Example {
    pub pair: QueuePair,
    pub cq: Shared<CompletionQueue>,
    page: Shared<DoorbellPage>,
    send_ring: NonNull<RdmaSqCommonWqe>,
    cq_ring: NonNull<RdmaCqeRequester>,
    handle: u64,
    cqes: usize,
}

impl Example {
    pub const DEPTH: u16 = 32;

    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let page = DoorbellPage::new(Pages::zeroed(4096).unwrap(), 1).unwrap();
        let ring = CqRing::new(128).unwrap();
        let cq_ring = ring.pages().start().cast();
        let cq = CompletionQueue::new(CqSetup {
            ring,
            spare: 16,
            icid: 1,
            doorbell: Doorbell::new(Register::new(&page, CQ_REGISTER).unwrap(), None).unwrap(),
            has_channel: false,
            has_shortcuts: true,
            pollers: LockMode::any_thread(),
            tally: None,
        })
        .unwrap();
        let send = SendSetup {
            ring: WorkRing::new(Self::DEPTH, MAX_SQ_WQE_ELEMENTS).unwrap(),
            depth: Self::DEPTH,
            icid: 2,
            doorbell: Doorbell::new(Register::new(&page, SQ_REGISTER).unwrap(), None).unwrap(),
            windows: Windows::common(&page),
            caps: CAPS,
            dpm: DpmLimits { edpm: Some(256), ldpm: Some(8192) },
            is_extended: false,
            tally: None,
        };
        let bindings = Bindings::new(&cq, None).unwrap();
        let (handle, send_ring) = (bindings.handle(), send.ring.pages().start().cast());
        let pair = QueuePair::new(bindings, 3, send, ReceiveSource::None, LockMode::any_thread());
        let example = Self { pair: pair.unwrap(), cq, page, send_ring, cq_ring, handle, cqes: 0 };
        example.reconnect();
        example
    }

    pub fn reconnect(&self) {
        self.pair.reset(false, || Ok(())).unwrap();
        self.pair.restart().and_then(|()| self.pair.open_sends()).unwrap();
    }

    pub fn send_queue(&self) -> Guard<'_, SendQueue> {
        self.pair.send.lock(Patience::Endless).unwrap()
    }

    pub fn post(&mut self, request: Request) -> Result<Rung, Refusal> {
        self.send_queue().post(request).map(|()| self.rung())
    }

    pub fn rung(&self) -> Rung {
        let burst: DbRoceDpmData = self.take(0);
        match self.take::<RdmaPwmVal16Data>(SQ_REGISTER).value.get() {
            0 => Rung::Burst { index: burst.prod_val.get() },
            index => Rung::Doorbell { index },
        }
    }

    /// Reads a part of the doorbell page, and clears it.
    fn take<T: Default>(&self, offset: u32) -> T {
        // SAFETY: `field` checks the range, and this page is plain memory.
        unsafe { self.page.pages().field::<T>(offset as usize).unwrap().replace(T::default()) }
    }

    pub fn first_wqe(&self) -> RdmaSqCommonWqe {
        // SAFETY: the QP keeps its ring.
        unsafe { self.send_ring.read() }
    }

    pub fn nic_finishes_sends(&mut self, count: u16) {
        self.nic_writes_send_cqe(count, RdmaCqeRequesterStatusEnum::OK);
    }

    pub fn nic_writes_send_cqe(&mut self, count: u16, status: RdmaCqeRequesterStatusEnum) {
        let (sq_cons, qp_handle) = (count.into(), self.handle.into());
        let flags = RdmaCqeFlags::default().with_toggle_bit(true);
        let cqe = RdmaCqeRequester { sq_cons, qp_handle, flags, status, ..Default::default() };
        // SAFETY: the CQ keeps its ring, and no test writes a whole lap.
        unsafe { self.cq_ring.add(self.cqes).write(cqe) };
        self.cqes += 1;
    }

    /// The `wr_id` of each completion.
    pub fn poll(&self) -> Vec<u64> {
        self.poll_for(64).into_iter().map(|(wr_id, _)| wr_id).collect()
    }

    pub fn poll_for(&self, room: usize) -> Vec<(u64, ibv_wc_status)> {
        let mut room = vec![MaybeUninit::uninit(); room];
        let taken = self.cq.lock_and_poll(&mut room);
        // SAFETY: the poll has filled that many.
        let completions = room[..taken].iter().map(|it| unsafe { it.assume_init() });
        completions.map(|completion| (completion.wr_id, completion.status)).collect()
    }
}
