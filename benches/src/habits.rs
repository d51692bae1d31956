//! A program with a [`Habit`], on a scripted NIC: its CPU time, and what it costs the PCIe bus.

use std::io::Result;

use qedr_client::sys::*;
use qedr_client::*;
use qedr_tests::{Habit, ScriptedNic, Tally};

use crate::calls;
use crate::meter::Meter;
use crate::nic::nowhere;

pub const ALL: [(&str, Habit); 4] = [
    ("One in 64 signalled", Habit::SeldomSignalled),
    ("All signalled, polled after 64", Habit::PolledLate),
    ("One in 64, with three at once after 30", Habit::Flurries),
    ("One in 64, and the NIC trails by 100", Habit::Stream),
];

/// The NIC must act between two posts of a QP. So that the clock is not read for each, this many
/// copies of the program take a step together.
const COPIES: usize = 32;
const TALLIED_SENDS: u64 = 33 * Habit::PERIOD * 10;

struct Copy {
    cq: Cq,
    qp: Qp,
    nic: ScriptedNic,
}

pub struct Program {
    habit: Habit,
    memory: Region,
    copies: Vec<Copy>,
    sends: u64,
}

impl Program {
    pub fn timed(context: &Context, habit: Habit) -> Result<Self> {
        Self::new(context, habit, COPIES)
    }

    pub fn tally(context: &Context, habit: Habit) -> Result<Tally> {
        let mut program = Self::new(context, habit, 1)?;
        while program.sends < TALLIED_SENDS {
            program.round(&mut Meter::new(false));
        }
        Ok(program.copies[0].nic.tally)
    }

    fn new(context: &Context, habit: Habit, copies: usize) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let copy = |_| {
            let cq = context.create_cq(Habit::DEPTH)?;
            let qp = pd.create_qp(&QpConfig { send_depth: Habit::DEPTH, ..QpConfig::rc(&cq) })?;
            qp.connect(&nowhere(), &Link::default())?;
            Ok(Copy { nic: ScriptedNic::new(&cq, std::slice::from_ref(&qp)), cq, qp })
        };
        let copies = (0..copies).map(copy).collect::<Result<_>>()?;
        Ok(Self { habit, memory: pd.register(8)?, copies, sends: 0 })
    }

    /// The sends from one poll to the next, and that poll.
    pub fn round(&mut self, meter: &mut Meter) {
        let signalled = [SendWr::new(1, Op::Send, [self.memory.sge(0, 8)]).inline()];
        let unsignalled = [signalled[0].clone().unsignalled()];
        let mut lists = [&unsignalled, &signalled].map(|request| SendList::new(request));
        let (qps, cqs): (Vec<_>, Vec<_>) =
            self.copies.iter().map(|copy| (copy.qp.raw(), copy.cq.raw())).unzip();
        for _ in 0..Habit::PERIOD {
            self.sends += 1;
            let list = lists[usize::from(self.habit.is_signalled(self.sends))].raw();
            // SAFETY: the QPs are alive, and the list borrows its data.
            let post = |qp: &_| unsafe { calls::post_send(*qp, list) };
            meter.measure(qps.len(), || qps.iter().for_each(post));
            for Copy { nic, .. } in &mut self.copies {
                // Copies share a window, so there is no telling whose burst it holds.
                if qps.len() == 1 {
                    nic.see_post(0)
                } else {
                    nic.read_wqe(0)
                }
                nic.finish(0, self.habit.finished_after(self.sends));
            }
        }
        let (room, mut is_done) = (&mut [ibv_wc::default(); 16], false);
        while !is_done {
            // SAFETY: the CQs are alive.
            let poll = |cq: &_| is_done = unsafe { calls::poll(*cq, room) } < room.len();
            meter.measure(0, || cqs.iter().for_each(poll));
            self.copies.iter_mut().for_each(|copy| copy.nic.see_poll());
        }
    }
}
