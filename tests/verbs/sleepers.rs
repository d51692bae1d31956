//! A program that sleeps on a channel is woken as on stock: an added signal never shows.

use crate::support::*;

struct Sleeper {
    pair: Pair,
    channel: Channel,
    cq: Cq,
}

impl Sleeper {
    fn new() -> Self {
        let pair = Pair::for_many();
        let channel = pair.a.host.context.create_channel().unwrap();
        let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
        Self { pair, channel, cq }
    }

    fn connect(&self) -> Connection {
        self.pair.add_connection(&QpConfig::rc(&self.cq))
    }

    /// Sleeps until an event, and gives what one poll then finds.
    fn wake(&self) -> Vec<u64> {
        assert!(self.channel.event(PATIENCE).unwrap().is_some(), "no event came");
        ids(&poll(&self.cq, 8))
    }

    #[track_caller]
    fn assert_undisturbed(&self) {
        assert_eq!(self.channel.event(A_MOMENT).unwrap(), None, "an event has no completion");
    }

    /// An unsignalled send is under way at the arming, and finishes long before a signalled one.
    fn wait_for_a_slow_peer(&self, Connection { near, far }: &Connection, first: SendWr) {
        let pair = &self.pair;
        near.post_send(&[first.unsignalled()]).unwrap();
        self.cq.arm(false).unwrap();
        near.post_send(&[pair.inline_send(2)]).unwrap();
        pair.expect(far, 1);
        take(&pair.b.recv_cq, 1);
        self.assert_undisturbed();
        pair.expect(far, 1);
        assert_eq!(self.wake(), [2]);
        take(&pair.b.recv_cq, 1);
    }
}

#[test]
fn a_new_cqs_first_event_comes_with_the_completion() {
    wake_ups_on_both(|| {
        for flags in [IBV_SEND_INLINE, 0] {
            let sleeper = Sleeper::new();
            let first = SendWr { flags, ..sleeper.pair.inline_send(1) };
            sleeper.wait_for_a_slow_peer(&sleeper.connect(), first);
            sleeper.assert_undisturbed();
        }
    });
}

#[test]
fn a_program_that_has_slept_once_is_not_woken_in_vain_after_a_busy_spell() {
    wake_ups_on_both(|| {
        let sleeper = Sleeper::new();
        let (pair, connection) = (&sleeper.pair, sleeper.connect());
        sleeper.cq.arm(false).unwrap();
        connection.near.post_send(&pair.inline_writes([0])).unwrap();
        assert_eq!(sleeper.wake(), [0]);
        for _ in 0..400 {
            connection.near.post_send(&pair.inline_writes([0])).unwrap();
            take(&sleeper.cq, 1);
        }
        sleeper.wait_for_a_slow_peer(&connection, pair.inline_send(1));
    });
}

#[test]
fn a_server_that_tells_64_clients_wakes_once_for_each_message() {
    wake_ups_on_both(|| {
        let sleeper = Sleeper::new();
        let (pair, cq) = (&sleeper.pair, &sleeper.cq);
        let clients = [(); 64].map(|()| sleeper.connect());
        cq.arm(false).unwrap();
        for message in 0..6 {
            clients[0].near.post_recv(&pair.a.receives([message])).unwrap();
            pair.send_back(&clients[0].far, 0);
            assert_eq!(sleeper.wake(), [message]);
            let news = [pair.inline_send(message).unsignalled()];
            clients.iter().for_each(|client| client.near.post_send(&news).unwrap());
            cq.arm(false).unwrap();
            assert_eq!(poll_all(cq, 8), []);
            // The clients are slow, so the server is asleep when its sends finish.
            clients.iter().for_each(|client| pair.expect(&client.far, 1));
            take(&pair.b.recv_cq, clients.len());
            sleeper.assert_undisturbed();
        }
    });
}

/// The one way for an added signal to show: it was under way when the CQ was first armed.
#[test]
fn a_completion_raises_an_event_after_an_added_signal_raised_an_empty_one() {
    ours().test_wake_ups(|| {
        let sleeper = Sleeper::new();
        let (pair, clients) = (&sleeper.pair, [(); 2].map(|()| sleeper.connect()));
        for Connection { near, .. } in &clients {
            for _ in 0..64 {
                near.post_send(&pair.inline_writes([0])).unwrap();
                take(&sleeper.cq, 1);
            }
            near.post_send(&[pair.inline_send(1).unsignalled()]).unwrap();
        }
        sleeper.cq.arm(false).unwrap();
        for Connection { far, .. } in &clients {
            pair.expect(far, 1);
            assert_eq!(sleeper.wake(), [0_u64; 0]);
        }
        clients[0].near.post_send(&pair.inline_writes([2])).unwrap();
        assert_eq!(sleeper.wake(), [2]);
    });
}

#[test]
fn a_completion_raises_an_event_after_a_reset_flushed_another_qp() {
    ours().test_wake_ups(|| {
        let sleeper = Sleeper::new();
        let (pair, [kept, reset]) = (&sleeper.pair, [(); 2].map(|()| sleeper.connect()));
        reset.near.post_recv(&pair.a.receives([1])).unwrap();
        sleeper.cq.arm(false).unwrap();
        reset.near.move_to(IBV_QPS_RESET).unwrap();
        // The flush's CQE raises the event, as on stock, but the program never sees it.
        assert_eq!(sleeper.wake(), [0_u64; 0]);
        kept.near.post_send(&pair.inline_writes([2])).unwrap();
        // A flush of several CQEs may raise more than one.
        let mut wakes = std::iter::repeat_with(|| sleeper.wake());
        assert_eq!(wakes.find(|ids| !ids.is_empty()), Some(vec![2]));
    });
}

/// Such an event arms the CQ again. The kernel may by then have given its doorbell to another CQ.
#[test]
fn an_empty_event_rings_no_doorbell_of_a_cq_that_is_being_destroyed() {
    uncounted(ours()).test(|| {
        let pair = Pair::for_many();
        let channel = pair.a.host.context.create_channel().unwrap();
        for_each_hold(11, |hold| {
            let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
            let connection = pair.add_connection(&QpConfig::rc(&cq));
            connection.near.post_recv(&pair.a.receives([1])).unwrap();
            cq.arm(false).unwrap();
            connection.near.move_to(IBV_QPS_RESET).unwrap();
            drop(connection);
            let (event, ()) = hold.race(|| channel.event(PATIENCE), || drop(cq));
            assert!(event.unwrap().is_some(), "{hold}");
            assert!(counters().violations.is_empty(), "{hold}");
        });
    });
}
