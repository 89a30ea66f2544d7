//! Any bytes on a connection: the decoder never panics, holds no more than has arrived, lets nothing unsigned through
//! a port with a key, and gives the same answer however the bytes are cut into reads.

#![no_main]

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use libfuzzer_sys::fuzz_target;
use tpukernel_wire::zmtp::codec::{self, Decoder, Item};
use tpukernel_wire::{Key, Message, WireError};

static KEY: LazyLock<Key> = LazyLock::new(|| Key::new("fuzz"));

/// The fuzzer can't forge a signature, so it may start further in: after the greeting, the handshake, or the signed
/// head of a message whose buffers are still to come.
static PREFIXES: LazyLock<[Vec<u8>; 4]> = LazyLock::new(|| {
    let handshake = [&codec::greeting()[..], &codec::ready("DEALER", b"peer")].concat();
    let mut message = Message { header: Bytes::from_static(br#"{"msg_type":"apply_request"}"#), ..Message::default() };
    KEY.sign(&mut message);
    let mut signed = BytesMut::from(&handshake[..]);
    for frame in message.into_frames() {
        codec::put_frame_header(&mut signed, frame.len(), true);
        signed.extend_from_slice(&frame);
    }
    [Vec::new(), codec::greeting().to_vec(), handshake, signed.to_vec()]
});

fn decode(mode: u8, data: &[u8], read: usize) -> (Vec<Item>, Result<(), WireError>) {
    let mut decoder = match mode & 12 {
        12 => Decoder::unchecked(),
        _ => Decoder::new((mode & 4 == 0).then(|| KEY.clone()), mode & 8 != 0),
    };
    let (mut items, mut arrived) = (Vec::new(), 0);
    for mut input in [&PREFIXES[usize::from(mode & 3)][..]].into_iter().chain(data.chunks(read)) {
        arrived += input.len() as u64;
        loop {
            match decoder.next(&mut input) {
                Ok(Some(item)) => items.push(item),
                Ok(None) => break,
                Err(fault) => return (items, Err(fault)),
            }
        }
        assert!(input.is_empty());
        // An empty buffer takes two bytes on the wire, and a place in a list.
        assert!(decoder.held() <= arrived * size_of::<Bytes>() as u64 / 2);
    }
    (items, Ok(()))
}

fuzz_target!(|data: &[u8]| {
    let &[mode, read, ref data @ ..] = data else { return };
    let (items, end) = decode(mode, data, usize::MAX);
    let (other_items, other_end) = decode(mode, data, usize::from(read) + 1);
    assert_eq!((&items, end), (&other_items, other_end));
    for item in items {
        match item {
            Item::Signed(message) => assert_eq!((mode & 4, KEY.verify(&message)), (0, Ok(()))),
            Item::Raw(_) => assert_ne!(mode & 4, 0),
            Item::Ready { identity, .. } => assert!(identity.len() <= 255),
            Item::Ping(context) => assert!(context.len() <= 16),
        }
    }
});
