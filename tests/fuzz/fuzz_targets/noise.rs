//! Any bytes in a handshake or after it: nothing panics, no handshake ends well without the key, and what opens is
//! always the start of what was sealed, however the bytes are changed and cut into reads.

#![no_main]

use futures::executor::block_on;
use futures::future::join;
use libfuzzer_sys::fuzz_target;
use tpukernel_wire::Key;
use tpukernel_wire::noise::{PREFACE, Purpose, accept, dial};

fn handshake(key: &Key, data: &[u8]) {
    let peer = |input| tokio::io::join(input, tokio::io::sink());
    let prefaced = [&PREFACE[..], data].concat();
    assert!(block_on(accept(&mut peer(data), key, Purpose::Controller)).is_err());
    assert!(block_on(accept(&mut peer(&prefaced), key, Purpose::Relay)).is_err());
    assert!(block_on(dial(&mut peer(data), key, Purpose::Files)).is_err());
}

/// `edits` are triples: two bytes of a place in the records, and what to flip there.
fn records(key: &Key, read: usize, edits: &[u8], data: &[u8]) {
    let (mut near, mut far) = tokio::io::duplex(256);
    let (dialled, accepted) =
        block_on(join(dial(&mut near, key, Purpose::Relay), accept(&mut far, key, Purpose::Relay)));
    let ((_, mut sealer), (mut opener, _)) = (dialled.unwrap(), accepted.unwrap());
    let mut sealed = Vec::new();
    data.split_inclusive(|byte| *byte == 0).for_each(|piece| sealer.seal(piece, &mut sealed).unwrap());
    let mut changed = sealed.clone();
    for &[high, low, flip] in edits.as_chunks().0 {
        changed.get_mut(usize::from(u16::from_be_bytes([high, low]))).into_iter().for_each(|byte| *byte ^= flip);
    }
    let mut opened = Vec::new();
    let ended = changed.chunks(read).try_for_each(|input| opener.open(input, &mut opened));
    assert!(data.starts_with(&opened));
    assert_eq!(changed == sealed, ended.is_ok() && opened == data);
    // What follows is the fuzzer's own.
    if ended.is_ok() && changed == sealed {
        let _ = data.chunks(read).try_for_each(|input| opener.open(input, &mut opened));
        assert_eq!(opened, data);
    }
}

fuzz_target!(|data: &[u8]| {
    let (key, &[mode, read, ref data @ ..]) = (Key::new("fuzz"), data) else { return };
    match data.split_at_checked(usize::from(mode >> 1 & 3) * 3) {
        Some((edits, data)) if mode & 1 == 0 => records(&key, usize::from(read) + 1, edits, data),
        _ => handshake(&key, data),
    }
});
