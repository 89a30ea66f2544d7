//! Encryption between our own parts: the Noise protocol `NNpsk0`, with a pre-shared key that comes from the slice's.
//!
//! The dialler sends [`PREFACE`], and then each side one handshake message. Every Noise message follows its length in
//! two big-endian bytes. A listener that can't read the first answers with an empty one. Each connection has keys of its
//! own, so a recording is of no use, even to someone who later learns the slice's key.

mod records;
mod streams;

use std::io;
use std::sync::Arc;

use snow::{Builder, HandshakeState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use self::records::{Opener, Sealer};
pub use self::streams::{Reader, Writer};
use crate::{Key, WireError};

/// A connection file has this as its `encryption` if its controller speaks it.
pub const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// ZMTP's first byte is 0xff.
pub const PREFACE: &[u8; 8] = b"tpukern1";
/// An ephemeral key and a tag.
const HANDSHAKE: usize = 48;

/// It is in the prologue, so a connection can't be turned to another use.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Controller,
    Relay,
    Files,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("{}", WireError::Signature)]
    WrongKey,
    #[error("it does not speak tpukernel's encryption")]
    Foreign,
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn begin(key: &Key, purpose: Purpose, is_dialling: bool) -> Result<HandshakeState, HandshakeError> {
    let prologue: &[u8] = match purpose {
        Purpose::Controller => b"tpukern1 controller",
        Purpose::Relay => b"tpukern1 relay",
        Purpose::Files => b"tpukern1 files",
    };
    let build = || {
        let builder = Builder::new(PROTOCOL.parse()?).psk(0, key.pre_shared())?.prologue(prologue)?;
        if is_dialling { builder.build_initiator() } else { builder.build_responder() }
    };
    Ok(build().map_err(io::Error::other)?)
}

fn write(state: &mut HandshakeState) -> io::Result<Vec<u8>> {
    let mut message = [0; 2 * HANDSHAKE];
    let length = state.write_message(&[], &mut message).map_err(io::Error::other)?;
    Ok([&(length as u16).to_be_bytes(), &message[..length]].concat())
}

async fn read(state: &mut HandshakeState, stream: &mut (impl AsyncRead + Unpin)) -> Result<(), HandshakeError> {
    let mut message = [0; HANDSHAKE];
    match usize::from(stream.read_u16().await?) {
        HANDSHAKE => stream.read_exact(&mut message).await?,
        0 => return Err(HandshakeError::WrongKey),
        _ => return Err(HandshakeError::Foreign),
    };
    state.read_message(&message, &mut [0; HANDSHAKE]).map(drop).map_err(|_| HandshakeError::WrongKey)
}

fn finish(state: HandshakeState) -> Result<(Opener, Sealer), HandshakeError> {
    let keys = Arc::new(state.into_stateless_transport_mode().map_err(io::Error::other)?);
    Ok((Opener::new(keys.clone()), Sealer::new(keys)))
}

/// Afterwards the listener is known to have the key.
pub async fn dial<S>(stream: &mut S, key: &Key, purpose: Purpose) -> Result<(Opener, Sealer), HandshakeError>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let mut state = begin(key, purpose, true)?;
    stream.write_all(&[&PREFACE[..], &write(&mut state)?].concat()).await?;
    read(&mut state, stream).await?;
    finish(state)
}

/// The dialler may only have repeated a recording, so it is known to have the key once its first record has opened.
pub async fn accept<S>(stream: &mut S, key: &Key, purpose: Purpose) -> Result<(Opener, Sealer), HandshakeError>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    for expected in PREFACE {
        if stream.read_u8().await? != *expected {
            return Err(HandshakeError::Foreign);
        }
    }
    let mut state = begin(key, purpose, false)?;
    let outcome = read(&mut state, stream).await;
    if let Err(HandshakeError::WrongKey) = outcome {
        stream.write_u16(0).await?;
    }
    outcome?;
    stream.write_all(&write(&mut state)?).await?;
    finish(state)
}
