//! Two ends of the resumable link, over a network that is cut at any moment and replays what it has seen.

use std::collections::VecDeque;
use std::sync::LazyLock;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tpukernel_wire::link::{Link, Parts, Received};
use tpukernel_wire::{Frames, Message, Session, WireError, to_json};

use crate::heap::Heap;
use crate::{key, seeded};

const PART: usize = 128 << 10;
/// The window of 2 MiB, and the message that fills it.
const MOST_IN_FLIGHT: usize = (2 << 20) + PART + 1024;
const HEARTBEAT: &str = r#""heartbeat""#;

/// No two parts of it are equal, so one that is out of place shows.
static NOISE: LazyLock<Bytes> = LazyLock::new(|| (0..1u32 << 20).flat_map(u32::to_le_bytes).collect());

#[derive(Debug, Clone)]
enum Step {
    /// An item with buffers of these sizes.
    Push(Vec<usize>),
    Heartbeat,
    /// The other end gets up to this many messages.
    Deliver(usize),
    /// The other end gets a copy of a message that arrived before, or that a cut held back.
    Replay(Index),
    Cut,
    Reconnect,
}

fn any_step() -> impl Strategy<Value = Step> {
    let size = prop_oneof![4 => 0..3usize, 4 => PART - 1..PART + 2, 2 => 0..3 * PART, 1 => 15 * PART..24 * PART];
    prop_oneof![
        4 => vec(size, 0..4).prop_map(Step::Push),
        1 => Just(Step::Heartbeat),
        6 => (1..20usize).prop_map(Step::Deliver),
        2 => any::<Index>().prop_map(Step::Replay),
        1 => Just(Step::Cut),
        2 => Just(Step::Reconnect),
    ]
}

#[derive(Default)]
struct End {
    link: Link,
    parts: Parts,
    pushed: Vec<(Bytes, Frames)>,
    /// What `push` returned for each.
    numbers: Vec<u64>,
    got: Vec<(Bytes, Frames)>,
    /// On its way to the other end.
    wire: VecDeque<Message>,
    stale: Vec<Message>,
}

impl End {
    fn take(&mut self, message: Message) {
        match self.link.receive(message).expect("an honest message is taken") {
            Received::Nothing => {}
            Received::Part { buffer, bytes } => self.parts.add(buffer, &bytes),
            Received::Item(message) if message.content == HEARTBEAT => {}
            Received::Item(message) => {
                self.got.push((message.content, message.buffers.into_iter().chain(self.parts.take()).collect()));
            }
        }
    }
}

struct Pair {
    session: Session,
    ends: [End; 2],
    ticket: u64,
}

impl Pair {
    fn new() -> Self {
        let mut pair = Self { session: Session::new(key()), ends: Default::default(), ticket: 0 };
        pair.play(0, &Step::Reconnect);
        pair
    }

    fn play(&mut self, side: usize, step: &Step) {
        let [this, other] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        match step {
            Step::Push(sizes) => {
                let number = this.pushed.len();
                let content = Bytes::from(number.to_string());
                let buffers: Frames =
                    sizes.iter().zip(number..).map(|(size, start)| NOISE.slice(start..start + size)).collect();
                this.numbers.push(this.link.push(content.clone(), buffers.clone()));
                this.pushed.push((content, buffers));
            }
            Step::Heartbeat => this.wire.extend(this.link.heartbeat(&self.session, HEARTBEAT.into())),
            Step::Deliver(most) => {
                for message in this.wire.drain(..this.wire.len().min(*most)) {
                    this.stale.push(message.clone());
                    other.take(message);
                }
            }
            Step::Replay(_) if this.stale.is_empty() => {}
            Step::Replay(which) => {
                assert!(matches!(other.link.receive(which.get(&this.stale).clone()), Err(WireError::Replay)));
            }
            Step::Cut | Step::Reconnect => {
                self.ticket += 1;
                let received = [other.link.received(), this.link.received()];
                for (end, acknowledged) in [this, other].into_iter().zip(received) {
                    end.stale.extend(end.wire.drain(..));
                    match step {
                        Step::Cut => end.link.disconnect(),
                        _ => end.link.resume(self.ticket, acknowledged),
                    }
                }
            }
        }
        for end in &mut self.ends {
            end.wire.extend(std::iter::from_fn(|| end.link.poll(&self.session)));
        }
        self.check();
    }

    fn check(&self) {
        for (sender, receiver) in self.ends.iter().zip(self.ends.iter().rev()) {
            let arrived = receiver.got.len();
            assert!(arrived <= sender.pushed.len(), "an item arrived twice");
            assert!(sender.numbers[arrived..].iter().all(|number| sender.link.holds(*number)), "let go too early");
            let in_flight = sender.wire.iter().flat_map(|message| &message.buffers).map(Bytes::len).sum::<usize>();
            assert!(in_flight <= MOST_IN_FLIGHT, "{in_flight} bytes are ahead of the next heartbeat");
        }
    }

    /// Delivers until both ends are silent. They get no heartbeats to help them.
    fn settle(&mut self) {
        while let Some(side) = self.ends.iter().position(|end| !end.wire.is_empty()) {
            self.play(side, &Step::Deliver(usize::MAX));
        }
        for (sender, receiver) in self.ends.iter().zip(self.ends.iter().rev()) {
            assert!(sender.pushed == receiver.got, "{} of {} arrived", receiver.got.len(), sender.pushed.len());
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_item_arrives_once_whole_and_in_order(steps in vec((0..2usize, any_step()), 1..60)) {
        let mut pair = Pair::new();
        for (side, step) in &steps {
            pair.play(*side, step);
        }
        pair.play(0, &Step::Reconnect);
        pair.settle();
        for side in [0, 1] {
            pair.play(side, &Step::Heartbeat);
        }
        pair.settle();
        prop_assert_eq!(pair.ends.map(|end| end.link.spooled()), [0, 0]);
    }
}

#[test]
fn a_cut_in_mid_push_repeats_only_what_had_not_arrived() {
    let mut pair = Pair::new();
    pair.play(0, &Step::Push(vec![30 * PART]));
    pair.play(0, &Step::Deliver(10));
    pair.play(0, &Step::Reconnect);
    pair.ends[0].stale.clear();
    pair.settle();
    assert_eq!(pair.ends[0].stale.iter().flat_map(|message| &message.buffers).count(), 20);
}

#[test]
fn what_waits_takes_no_more_memory_than_is_counted() {
    let (mut link, lines, heap) = (Link::default(), "a line\n".repeat(17_000), Heap::mark());
    (0..100).for_each(|_| _ = link.push(to_json(&lines), Vec::new()));
    assert!(heap.live() < link.spooled() + PART, "{} for {}", heap.live(), link.spooled());
}
