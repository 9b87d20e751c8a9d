//! A connection outlives its sockets, and carries every packet and letter once and in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use corelane_drivers::protocol::Chores;
use corelane_engine::net::{Event, Remote};

use crate::core::Core;
use crate::node::{LISTEN, Node, PATIENCE, logged};
use crate::relay::Relay;

struct End {
    node: Node,
    core: Core,
    remote: Remote,
    letters: u64,
    lost: Option<String>,
}

/// A dialler and a listener, which each send the other the same stream through a relay.
struct Talk {
    ends: [End; 2],
    relay: Arc<Relay>,
    sent: u64,
}

impl Talk {
    fn new(dialler_leads: bool, peer_timeout: &str) -> Self {
        let timeout = ("network.peer_timeout", peer_timeout);
        let dialler = Node::with_id(&[timeout], (!dialler_leads).into());
        let listener = Node::with_id(&[LISTEN, timeout], dialler_leads.into());
        let relay = Relay::to(listener.address());
        let (out, back) = dialler.connect(&listener, &relay.address);
        let chores = Chores::start().unwrap();
        let ends = [(dialler, out), (listener, back)].map(|(node, remote)| {
            let mut core = Core::new(&chores);
            core.turn(&node);
            End {
                node,
                core,
                remote,
                letters: 0,
                lost: None,
            }
        });
        Self {
            ends,
            relay,
            sent: 0,
        }
    }

    fn say(&mut self, count: u64) {
        for number in self.sent..self.sent + count {
            for End {
                node, core, remote, ..
            } in &mut self.ends
            {
                core.send(remote.paths[0], &[7; 1000]);
                node.net.tell(remote.connection, &number);
            }
        }
        self.sent += count;
    }

    #[track_caller]
    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self) {
            let lost = self.ends.each_ref().map(|end| &end.lost);
            assert!(Instant::now() < deadline, "lost: {lost:?}");
            for end in &mut self.ends {
                end.core.turn(&end.node);
                for event in end.node.events.try_iter() {
                    match event {
                        Event::Told { message, .. } => {
                            assert_eq!(message.parse::<u64>().unwrap(), end.letters);
                            end.letters += 1;
                        }
                        Event::Lost { cause, .. } => end.lost = Some(cause),
                        other => assert!(matches!(other, Event::Moved { .. }), "{other:?}"),
                    }
                }
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    #[track_caller]
    fn finish(&mut self) {
        let has_all = |talk: &Self, end: &End| [end.letters, end.core.received.0] == [talk.sent; 2];
        self.run_until(|talk| talk.ends.iter().all(|end| has_all(talk, end)));
    }

    fn lost(&mut self) -> [String; 2] {
        self.run_until(|talk| talk.ends.iter().all(|end| end.lost.is_some()));
        self.ends.each_mut().map(|end| end.lost.take().unwrap())
    }
}

#[test]
fn broken_data_sockets_are_replaced_with_no_new_handshake() {
    for dialler_leads in [false, true] {
        let mut talk = Talk::new(dialler_leads, "60s");
        for round in 1..=5 {
            talk.say(100);
            talk.run_until(|talk| talk.ends[0].core.received.0 > talk.sent - 100);
            talk.say(100);
            // The small wire, or the idle bulk wire.
            let socket = talk.relay.connections() - 1 - round as usize % 2;
            talk.relay.cut(socket..=socket);
            talk.run_until(|talk| {
                talk.ends
                    .iter()
                    .all(|end| end.node.counters().relinks >= round)
            });
            talk.finish();
        }
        for end in &talk.ends {
            let counters = end.node.counters();
            assert_eq!((counters.handshakes, counters.reconnects), (1, 0));
        }
        logged(&[
            talk.ends[1].node.address(),
            "failed",
            "carrying on over tcp",
        ]);
    }
}

#[test]
fn connection_survives_the_loss_of_all_its_sockets_at_any_step_of_resuming() {
    for dialler_leads in [false, true] {
        let mut talk = Talk::new(dialler_leads, "60s");
        for step in 0..25 {
            talk.say(40);
            let next_cut = Instant::now() + Duration::from_micros(40 * step * step);
            talk.run_until(|_| Instant::now() > next_cut);
            talk.relay.cut(..);
        }
        talk.say(40);
        talk.finish();
        for end in &talk.ends {
            let counters = end.node.counters();
            assert!(
                counters.reconnects > 0 && counters.lost == 0,
                "{counters:?}"
            );
        }
    }
}

#[test]
fn an_altered_byte_on_the_control_socket_costs_only_that_socket() {
    let mut talk = Talk::new(false, "60s");
    talk.relay.garbles_once.store(true, SeqCst);
    talk.say(10);
    talk.finish();
    let counters = talk.ends[1].node.counters();
    assert_eq!((counters.reconnects, counters.lost), (1, 0));
}

#[test]
fn sockets_that_fall_silent_are_replaced_before_the_time_out() {
    let mut talk = Talk::new(false, "6s");
    talk.say(10);
    talk.finish();
    (talk.relay.silent_below).store(talk.relay.connections(), SeqCst);
    talk.say(10);
    talk.finish();
    assert!(
        talk.ends
            .iter()
            .all(|end| end.node.counters().reconnects > 0)
    );
}

#[test]
fn closed_connection_that_cannot_be_resumed_is_lost_at_both_ends() {
    let mut talk = Talk::new(true, "4s");
    talk.relay.turns_away.store(true, SeqCst);
    talk.relay.cut(..);
    for cause in talk.lost() {
        assert!(cause.contains("it closed the connection"), "{cause}");
    }
}

#[test]
fn connection_whose_data_sockets_cannot_be_replaced_is_lost_after_the_time_out() {
    let mut talk = Talk::new(true, "3s");
    talk.relay.turns_away.store(true, SeqCst);
    talk.relay.cut(1..);
    for cause in talk.lost() {
        assert!(cause.contains("no working link for 3s"), "{cause}");
    }
}
