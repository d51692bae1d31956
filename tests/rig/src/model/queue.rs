//! The WQEs in a ring, and the completions that CQEs stand for.

use std::collections::VecDeque;

use rdma_core_sys::verbs::*;

use crate::device::Memory;
use crate::verbs::Completion;
use crate::wire::Cqe;

const SEND_STATUSES: [ibv_wc_status; 12] = [
    IBV_WC_SUCCESS,
    IBV_WC_BAD_RESP_ERR,
    IBV_WC_LOC_LEN_ERR,
    IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_LOC_PROT_ERR,
    IBV_WC_MW_BIND_ERR,
    IBV_WC_REM_INV_REQ_ERR,
    IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_OP_ERR,
    IBV_WC_RNR_RETRY_EXC_ERR,
    IBV_WC_RETRY_EXC_ERR,
    IBV_WC_WR_FLUSH_ERR,
];

const RECEIVE_STATUSES: [ibv_wc_status; 8] = [
    IBV_WC_SUCCESS,
    IBV_WC_LOC_ACCESS_ERR,
    IBV_WC_LOC_LEN_ERR,
    IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_LOC_PROT_ERR,
    IBV_WC_MW_BIND_ERR,
    IBV_WC_REM_INV_RD_REQ_ERR,
    IBV_WC_WR_FLUSH_ERR,
];

fn status(known: &[ibv_wc_status], cqe: &Cqe) -> ibv_wc_status {
    known.get(usize::from(cqe.status())).copied().unwrap_or(IBV_WC_GENERAL_ERR)
}

/// Who asked for a request's CQE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Nobody,
    Program,
    /// The provider, which owes the CQE a slot beyond the CQ's depth until it is written.
    Added {
        needs_slot: bool,
    },
}

struct Outstanding {
    offset: usize,
    bytes: Vec<u8>,
    signal: Signal,
    completion: Completion,
}

pub struct Queue {
    pub(super) ring: Memory,
    /// Bytes posted.
    pub(super) offset: usize,
    outstanding: VecDeque<Outstanding>,
    pub completed: u32,
    /// The furthest that a polled CQE has reached. Only an added signal's goes past `completed`.
    pub finished: u32,
    /// The furthest that a success in the ring may reach.
    maybe_finished: u32,
    /// The last request's CQE is in the ring, where nothing has kept a poster from finding it.
    pub is_in_sight: bool,
    /// How many requests had been posted when the CQ was last armed.
    pub before_arming: u32,
}

impl Queue {
    pub(super) fn new(ring: Memory) -> Self {
        Self {
            ring,
            offset: 0,
            outstanding: VecDeque::new(),
            completed: 0,
            finished: 0,
            maybe_finished: 0,
            is_in_sight: false,
            before_arming: 0,
        }
    }

    pub fn waiting(&self) -> usize {
        self.outstanding.len()
    }

    pub fn posted(&self) -> u32 {
        self.completed + self.waiting() as u32
    }

    /// Takes the next `length` bytes of the ring as a WQE.
    pub(super) fn fetch(
        &mut self,
        length: usize,
        signal: Signal,
        completion: Completion,
    ) -> Vec<u8> {
        let (offset, bytes) = (self.offset, self.ring.read(self.offset, length));
        (self.offset, self.is_in_sight) = (self.offset + length, false);
        self.outstanding.push_back(Outstanding {
            offset,
            bytes: bytes.clone(),
            signal,
            completion,
        });
        bytes
    }

    fn retire(&mut self) -> Option<Completion> {
        let oldest = self.outstanding.pop_front()?;
        let now = self.ring.read(oldest.offset, oldest.bytes.len());
        assert_eq!(now, oldest.bytes, "a WQE changed while the NIC could read it");
        self.completed += 1;
        self.finished = self.finished.max(self.completed);
        Some(oldest.completion)
    }

    /// How many outstanding requests `cqe` covers, unless its count was never posted.
    fn covered(&self, cqe: &Cqe) -> Option<usize> {
        let count = usize::from(cqe.count().wrapping_sub(self.completed as u16));
        (1..=self.waiting()).contains(&count).then_some(count)
    }

    /// A send's CQE is in the ring, where the provider may see it. One that `is_new` has just been
    /// written. Returns whether it takes a slot that the provider owes.
    pub fn show(&mut self, cqe: &Cqe, is_new: bool) -> bool {
        let Some(count) = self.covered(cqe).filter(|_| cqe.status() == 0) else { return false };
        self.maybe_finished = self.maybe_finished.max(self.completed + count as u32);
        if !is_new {
            return false;
        }
        self.is_in_sight |= count == self.waiting();
        match &mut self.outstanding[count - 1].signal {
            Signal::Added { needs_slot } => std::mem::take(needs_slot),
            _ => false,
        }
    }

    pub(super) fn is_polled_idle(&self) -> bool {
        self.finished == self.posted()
    }

    pub(super) fn may_be_idle(&self) -> bool {
        self.is_polled_idle() || self.maybe_finished == self.posted()
    }

    /// The last request asked for a CQE, and that has come.
    pub(super) fn is_plainly_idle(&self) -> bool {
        let is_shown = |last: &Outstanding| last.signal != Signal::Nobody && self.is_in_sight;
        self.is_polled_idle() || self.outstanding.back().is_some_and(is_shown)
    }

    pub(super) fn has_cqe_on_its_way(&self) -> bool {
        let finished = (self.maybe_finished.max(self.finished) - self.completed) as usize;
        self.outstanding.iter().skip(finished).any(|request| request.signal != Signal::Nobody)
    }

    pub fn slots_owed(&self) -> u32 {
        let owed = |request: &&Outstanding| request.signal == Signal::Added { needs_slot: true };
        self.outstanding.iter().filter(owed).count() as u32
    }

    /// Reports requests up to the CQE's count. False if `room` ran out.
    fn complete_up_to(
        &mut self,
        cqe: &Cqe,
        (all, room): (&mut Vec<Completion>, usize),
        describe: impl Fn(Completion, bool) -> Completion,
    ) -> bool {
        for left in (0..self.covered(cqe).unwrap_or(0)).rev() {
            if all.len() == room {
                return false;
            }
            let oldest = &self.outstanding[0];
            let completion = describe(oldest.completion, left == 0);
            if oldest.signal == Signal::Program || completion.status != IBV_WC_SUCCESS {
                all.push(completion);
            }
            self.retire();
        }
        true
    }

    pub fn complete_sends(
        &mut self,
        cqe: &Cqe,
        (all, room): (&mut Vec<Completion>, usize),
    ) -> bool {
        if cqe.status() != 0 {
            return self.complete_up_to(cqe, (all, room), |completion, is_last| {
                let is_about_it = cqe.status() == Cqe::SEND_FLUSH || is_last;
                let status = if is_about_it { status(&SEND_STATUSES, cqe) } else { IBV_WC_SUCCESS };
                Completion { status, ..completion }
            });
        }
        let end = self.completed + self.covered(cqe).unwrap_or(0) as u32;
        while self.finished < end {
            if all.len() == room {
                return false;
            }
            let request = &mut self.outstanding[(self.finished - self.completed) as usize];
            self.finished += 1;
            let frees_slots = match &mut request.signal {
                Signal::Program => {
                    all.push(request.completion);
                    true
                }
                // To the program, the CQE of an added signal was never written.
                Signal::Added { needs_slot } => {
                    *needs_slot = false;
                    false
                }
                Signal::Nobody => self.finished == end,
            };
            while frees_slots && self.completed < self.finished {
                self.retire();
            }
        }
        true
    }

    pub fn complete_receives(
        &mut self,
        cqe: &Cqe,
        qp_num: u32,
        output: (&mut Vec<Completion>, usize),
    ) -> bool {
        if cqe.status() == Cqe::RECEIVE_FLUSH {
            return self.complete_up_to(cqe, output, |posted, _| received(cqe, posted.id, qp_num));
        }
        output.0.extend(self.retire().map(|posted| received(cqe, posted.id, qp_num)));
        true
    }

    pub fn complete_shared(&mut self, cqe: &Cqe, qp_num: u32) -> Option<Completion> {
        self.retire().map(|_| received(cqe, cqe.srq_wr_id(), qp_num))
    }
}

fn received(cqe: &Cqe, id: u64, qp_num: u32) -> Completion {
    let status = status(&RECEIVE_STATUSES, cqe);
    let bare = Completion { id, status, opcode: IBV_WC_RECV, qp_num, ..Completion::default() };
    let (length, imm_or_rkey) = (cqe.length(), cqe.imm_or_rkey());
    if status != IBV_WC_SUCCESS {
        bare
    } else if cqe.has(Cqe::IMMEDIATE) {
        let opcode = if cqe.has(Cqe::WRITE) { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV };
        Completion {
            length,
            opcode,
            imm_or_rkey: imm_or_rkey.to_be(),
            flags: IBV_WC_WITH_IMM,
            ..bare
        }
    } else if cqe.has(Cqe::INVALIDATES) {
        Completion { length, imm_or_rkey, flags: IBV_WC_WITH_INV, ..bare }
    } else {
        Completion { length, ..bare }
    }
}
