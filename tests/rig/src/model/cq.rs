//! What a CQ must tell the NIC, and the completions that CQEs stand for.

use std::collections::VecDeque;

use rdma_core_sys::verbs::*;

use super::Queue;
use crate::device::{CQ_ICID, Cq, Settings};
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

pub struct ModelCq {
    pub real: Cq,
    /// Written by the NIC, and not yet consumed.
    pub waiting: VecDeque<Cqe>,
    produced: u32,
    /// The count in the last doorbell.
    reported: u32,
    /// The flags that doorbells must carry until the event.
    armed: u8,
    stock_doorbells: bool,
}

impl ModelCq {
    pub fn new(settings: Settings) -> Self {
        let (real, stock_doorbells) = (Cq::new(settings), settings.stock_doorbells);
        Self { real, waiting: VecDeque::new(), produced: 0, reported: 0, armed: 0, stock_doorbells }
    }

    /// Does nothing once the CQ holds all that it promised to.
    pub fn write(&mut self, cqe: Cqe) {
        if self.waiting.len() < self.real.queue().depth() as usize {
            assert!(self.produced - self.reported < self.real.slots() - 1, "the CQ overran");
            self.real.write(self.produced, cqe.0);
            self.produced += 1;
            self.waiting.push_back(cqe);
        }
    }

    pub fn arm(&mut self, solicited_only: bool) {
        self.real.arm(solicited_only);
        self.armed = if solicited_only { 0x08 } else { 0x10 };
        assert!(self.check_doorbell(), "arming rings");
    }

    pub fn event(&mut self) {
        self.real.event();
        self.armed = 0;
    }

    pub fn resize(&mut self, depth: u32) {
        let expected = match depth {
            _ if (depth as usize) < self.waiting.len() => Err(libc::EINVAL),
            _ if depth >= self.real.slots() => Err(libc::EOPNOTSUPP),
            _ => Ok(()),
        };
        assert_eq!(self.real.queue().resize(depth).map_err(|error| error.errno), expected);
        assert!(expected.is_err() || self.real.queue().depth() >= depth);
        self.check_doorbell();
    }

    /// Returns whether it was rung.
    pub fn check_doorbell(&mut self) -> bool {
        let consumed = self.produced - self.waiting.len() as u32;
        let rung = self.real.bell.register.take().inspect(|word| {
            let (head, count) = word.split_at(4);
            assert_eq!(head, [&CQ_ICID.to_le_bytes()[..], &[self.armed, 1]].concat());
            assert_eq!(&self.real.bell.record.all(), word, "the recovery record");
            let count = u32::from_le_bytes(count.try_into().unwrap());
            assert!((self.reported..=consumed).contains(&count), "a doorbell for {count} CQEs");
            self.reported = count;
        });
        let room = self.real.slots() - 1 - (consumed - self.reported);
        assert!(room >= self.real.queue().depth(), "the NIC knows of room for only {room} CQEs");
        // The NIC raises an event for any CQE that it believes unconsumed.
        assert!(self.reported == consumed || self.armed == 0 && !self.stock_doorbells);
        rung.is_some()
    }
}

impl Queue {
    /// Reports requests up to the CQE's count, unless that was never posted. False if `room` ran out.
    fn complete_up_to(
        &mut self,
        cqe: &Cqe,
        (all, room): (&mut Vec<Completion>, usize),
        describe: impl Fn(Completion, bool) -> Completion,
    ) -> bool {
        let count = usize::from(cqe.count().wrapping_sub(self.completed as u16));
        if count > self.waiting() {
            return true;
        }
        for left in (0..count).rev() {
            let oldest = &self.outstanding[0];
            let completion = describe(oldest.completion, left == 0);
            if oldest.signalled || completion.status != IBV_WC_SUCCESS {
                if all.len() == room {
                    return false;
                }
                all.push(completion);
            }
            self.retire();
        }
        true
    }

    pub fn complete_sends(&mut self, cqe: &Cqe, output: (&mut Vec<Completion>, usize)) -> bool {
        self.complete_up_to(cqe, output, |completion, is_last| match cqe.status() {
            code if code == Cqe::SEND_FLUSH || is_last => {
                Completion { status: status(&SEND_STATUSES, cqe), ..completion }
            }
            _ => completion,
        })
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
    let (length, tag) = (cqe.length(), cqe.tag());
    if status != IBV_WC_SUCCESS {
        bare
    } else if cqe.has(Cqe::IMMEDIATE) {
        let opcode = if cqe.has(Cqe::WRITE) { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV };
        Completion { length, opcode, tag: tag.to_be(), flags: IBV_WC_WITH_IMM, ..bare }
    } else if cqe.has(Cqe::INVALIDATES) {
        Completion { length, tag, flags: IBV_WC_WITH_INV, ..bare }
    } else {
        Completion { length, ..bare }
    }
}
