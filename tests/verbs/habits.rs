//! Programs that signal seldom or poll late get EDPM too, and see no difference.

use qedr_tests::{Habit, ScriptedNic, Tally};

use crate::support::*;

const SENDS: u64 = 1100 * 6;

/// Each has a path of its own through the provider.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Classic,
    /// `ibv_wr_*`, and an extended CQ.
    Modern,
    ThreadDomain,
    SingleThreadedCq,
    /// Three QPs take turns.
    SharedCq,
    NotInline,
}

const STYLES: [Style; 6] = {
    use Style::*;
    [Classic, Modern, ThreadDomain, SingleThreadedCq, SharedCq, NotInline]
};

struct Program {
    style: Style,
    memory: Region,
    cq: Cq,
    qps: Vec<Qp>,
    nic: ScriptedNic,
    polled: Vec<u64>,
}

impl Program {
    #[allow(unsafe_code)]
    fn new(style: Style, send_depth: u32, cq_depth: u32) -> Self {
        let mut host = Host::open(0);
        let cq = match style {
            Style::Modern => host.context.create_cq_ex(cq_depth, None),
            Style::ThreadDomain => {
                host = host.in_parent_domain(true);
                // SAFETY: only this thread uses the CQ.
                unsafe { host.context.create_cq_ex_with(cq_depth, None, Some(&host.pd), |_| {}) }
            }
            Style::SingleThreadedCq => Ok(host.single_threaded_cq(cq_depth)),
            _ => host.context.create_cq(cq_depth),
        };
        let (cq, send_ops) = (cq.unwrap(), if style == Style::Modern { ALL_SEND_OPS } else { 0 });
        let config = QpConfig { send_depth, send_ops, ..QpConfig::rc(&cq) };
        let count = if style == Style::SharedCq { 3 } else { 1 };
        let qps = Vec::from_iter((0..count).map(|_| host.pd.create_qp(&config).unwrap()));
        let (memory, nic) =
            (host.pd.register(8).unwrap(), ScriptedNic::connect(&cq, &qps).unwrap());
        Self { style, memory, cq, qps, nic, polled: vec![] }
    }

    fn try_post(&mut self, qp: usize, number: u64, is_signalled: bool) -> Result<(), i32> {
        let mut send = SendWr::new(number, Op::Send, [self.memory.sge(0, 8)]);
        send.flags = if is_signalled { IBV_SEND_SIGNALED } else { 0 };
        send.flags |= if self.style == Style::NotInline { 0 } else { IBV_SEND_INLINE };
        match self.style {
            Style::Modern => {
                self.qps[qp].post_batch(&[send]).map_err(|error| code::<()>(Err(error)))
            }
            _ => self.qps[qp].post_send(&[send]).map_err(|error| error.code),
        }
        .map(|()| self.nic.see_post(qp))
    }

    /// Posts send `number` on each QP, and has the NIC get as far as `finished`.
    fn send(&mut self, number: u64, is_signalled: bool, finished: u64) {
        for qp in 0..self.qps.len() {
            self.try_post(qp, number, is_signalled).unwrap();
            self.nic.finish(qp, finished);
        }
    }

    fn poll(&mut self) {
        let completions = poll_all(&self.cq, 16);
        assert!(completions.iter().all(|completion| completion.status == IBV_WC_SUCCESS));
        self.polled.extend(ids(&completions));
        self.nic.see_poll();
    }

    /// Checks that the program sees its own completions and no others.
    fn follow(mut self, habit: Habit) -> Tally {
        for number in 1..=SENDS {
            self.send(number, habit.is_signalled(number), habit.finished_after(number));
            if number.is_multiple_of(Habit::PERIOD) {
                self.poll();
            }
        }
        self.poll();
        let signalled = (1..=habit.finished_after(SENDS)).filter(|send| habit.is_signalled(*send));
        let expected = signalled.flat_map(|send| vec![send; self.qps.len()]);
        assert_eq!(self.polled, Vec::from_iter(expected), "{habit:?} {:?}", self.style);
        self.nic.tally
    }
}

fn usual(style: Style) -> Program {
    Program::new(style, Habit::DEPTH, Habit::DEPTH)
}

fn percent_by_dpm(tally: Tally) -> u64 {
    100 * (tally.edpm + tally.ldpm) / tally.sends
}

#[test]
fn each_habit_gets_its_share_of_bursts() {
    inert().test(|| {
        let targets =
            [(Habit::SeldomSignalled, 95), (Habit::PolledLate, 95), (Habit::Flurries, 80)];
        for (style, (habit, target)) in STYLES.into_iter().flat_map(|s| targets.map(|t| (s, t))) {
            let tally = usual(style).follow(habit);
            assert!(percent_by_dpm(tally) >= target, "{style:?} {habit:?} {tally:?}");
            assert_eq!(if style == Style::NotInline { tally.edpm } else { tally.ldpm }, 0);
        }
    });
}

#[test]
fn a_stream_costs_few_cqes() {
    inert().test(|| {
        for style in STYLES {
            let tally = usual(style).follow(Habit::Stream);
            assert!(tally.cqes * 100 <= tally.sends * 4, "{style:?} {tally:?}");
        }
    });
}

#[test]
fn the_stock_setting_gives_stocks_counts() {
    let habits = [Habit::SeldomSignalled, Habit::PolledLate, Habit::Flurries, Habit::Stream];
    let body = Body::new(|()| habits.map(|habit| usual(Style::Classic).follow(habit)));
    let [like_stock, stock] =
        [like_stock(), on(Provider::Stock)].map(|on| on.flags(["--inert"]).call(&body, ()).value());
    assert_eq!(like_stock, stock);
}

#[test]
fn an_armed_cq_gets_no_added_cqe_until_the_arming_is_spent() {
    inert().test(|| {
        for style in STYLES {
            let [mut for_any, for_solicited] = [false, true].map(|solicited_only| {
                let program = usual(style);
                program.cq.arm(solicited_only).map(|()| program).unwrap()
            });
            let own = SENDS / Habit::PERIOD * for_any.qps.len() as u64;
            assert_eq!(for_solicited.follow(Habit::SeldomSignalled).cqes, own, "{style:?}");

            (1..=100).for_each(|number| for_any.send(number, false, number));
            assert_eq!(for_any.nic.tally.cqes, 0);
            for number in 101..=102 {
                for_any.send(number, true, number);
                for_any.poll();
            }
            for_any.send(103, false, 103);
            assert_eq!(for_any.nic.tally.cqes, 3 * for_any.qps.len() as u64, "{style:?}");
        }
    });
}

#[test]
fn a_cq_of_depth_one_never_overflows() {
    inert().test(|| {
        for style in STYLES.into_iter().filter(|style| *style != Style::SharedCq) {
            let mut program = Program::new(style, 2200, 1);
            for number in 1..=SENDS {
                if number.is_multiple_of(1100) {
                    program.poll();
                }
                program.send(number, number.is_multiple_of(1100), number);
            }
            program.poll();
            assert_eq!(program.polled, Vec::from_iter((1100..=SENDS).step_by(1100)));
            // Each poll gives back an allowance of 84, after which sends go plain as on stock.
            let Tally { edpm, ldpm, .. } = program.nic.tally;
            assert!(edpm + ldpm >= 84 * SENDS / 1100, "{:?}", program.nic.tally);
        }
    });
}

#[test]
fn added_signals_leave_a_cq_all_the_depth_that_it_reports() {
    inert().test(|| {
        for asked in [1, 63, 111, 112, 256] {
            let mut program = Program::new(Style::Classic, 4096, asked);
            let sends = 3 * u64::from(program.cq.depth());
            (1..=sends).for_each(|number| program.send(number, number % 3 == 0, number));
            program.poll();
            assert_eq!(program.polled, Vec::from_iter((3..=sends).step_by(3)));
        }
    });
}

#[test]
fn a_queue_is_full_at_the_same_request_as_without_added_signals() {
    inert().test(|| {
        for style in STYLES {
            let mut program = Program::new(style, 40, Habit::DEPTH);
            (1..=40).for_each(|number| program.send(number, number == 10, number));
            assert_eq!(program.try_post(0, 41, false), Err(libc::ENOMEM));
            program.poll();
            (41..=50).for_each(|number| program.send(number, false, number));
            program.poll();
            assert_eq!(program.try_post(0, 51, true), Err(libc::ENOMEM));
        }
    });
}

#[test]
fn after_a_flurry_the_second_send_is_a_burst() {
    inert().test(|| {
        for (style, length) in STYLES.into_iter().flat_map(|s| [(s, 2), (s, 3), (s, 100)]) {
            let mut program = usual(style);
            (1..=length).for_each(|n| program.send(n, false, if n == length { n } else { 0 }));
            program.send(length + 1, false, length + 1);
            let before = program.nic.tally;
            program.send(length + 2, false, length + 2);
            assert_eq!(program.nic.tally.pcie_reads, before.pcie_reads, "{style:?} {length}");
        }
    });
}

#[test]
fn an_error_is_reported_as_it_would_be_without_added_signals() {
    let body = Body::new(|()| {
        let hosts = Host::both();
        Failure::ALL.map(|failure| {
            let pair = failure.pair(&hosts);
            let post = |request| pair.a.qp.post_send(&[request]).unwrap();
            for id in 1..=3 {
                pair.a.memory.write(0, &[id as u8; 8]);
                post(pair.write(id).inline().unsignalled());
                wait_until(|| pair.b.memory.read(0, 8) == [id as u8; 8]);
            }
            // Its ACK covers those before it, which a peer that falls silent would leave in doubt.
            post(pair.write(4));
            let mut all = take(&pair.a.send_cq, 1);
            post(failure.request(&pair, 5));
            post(pair.write(6).inline().unsignalled());
            all.extend(take(&pair.a.send_cq, 2));
            post(pair.write(7).inline().unsignalled());
            all.extend(take(&pair.a.send_cq, 1));
            assert_eq!(poll_all(&pair.a.send_cq, 4), []);
            statuses(&all)
        })
    });
    assert_eq!(ours().call(&body, ()).value(), like_stock().call(&body, ()).value());
}

#[test]
fn another_thread_looks_into_a_single_threaded_cq() {
    inert().test(|| {
        let mut program = usual(Style::SingleThreadedCq);
        program.send(1, true, 1);
        program.poll();
        let post = || (2..=4).for_each(|number| program.send(number, true, number));
        std::thread::scope(|scope| _ = scope.spawn(post));
        assert_eq!(program.nic.tally.edpm, 4);
    });
}

#[test]
fn a_poll_passes_added_signals_at_a_cost_that_their_allowance_bounds() {
    inert().test(|| {
        let [few, many] = [300, 3000].map(|sends| {
            let mut program = Program::new(Style::Classic, 4096, Habit::DEPTH);
            (1..=sends).for_each(|number| program.send(number, false, number));
            instructions_of(|| assert_eq!(poll(&program.cq, 16), []))
        });
        assert_eq!(few, many);
    });
}
