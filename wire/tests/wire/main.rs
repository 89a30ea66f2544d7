//! The tests of `wire`, in one binary because each costs link time.

mod dialling;
mod framing;
mod heap;
mod link;
mod listener;
mod rig;
mod signing;
mod strangers;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpukernel_wire::{Key, Message, Session};

/// Every run draws the same cases, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> ProptestConfig {
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().expect("the seed is a number"));
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..ProptestConfig::default() }
}

fn key() -> Key {
    Key::new("a key for tests")
}

fn signed(msg_type: &str) -> Message {
    Session::new(key()).message(msg_type, None, &())
}

/// Lengths lie around 255, where a frame's header changes its form.
fn any_frame() -> impl Strategy<Value = Bytes> {
    let len = prop_oneof![0..4usize, 253..259usize, 0..600usize];
    (len, any::<u8>()).prop_map(|(len, first)| (0..len).map(|at| first.wrapping_add(at as u8)).collect())
}

fn any_request() -> impl Strategy<Value = Message> {
    let frames = |most| prop::collection::vec(any_frame(), 0..most);
    (frames(3), any_frame(), any_frame(), frames(4)).prop_map(|(routing, metadata, content, buffers)| {
        let message = Session::new(key()).encoded("apply_request", None, metadata, content);
        message.with_routing(routing).with_buffers(buffers)
    })
}
