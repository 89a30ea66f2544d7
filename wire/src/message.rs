//! Jupyter's message format, kept as raw frames so that routing never re-encodes or copies.

use std::borrow::Cow;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub type Frames = Vec<Bytes>;

pub const DELIMITER: &[u8] = b"<IDS|MSG>";
const EMPTY: Bytes = Bytes::from_static(b"{}");

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the frames are not a Jupyter message")]
    Frames,
    #[error("the signature does not match the key")]
    Signature,
    #[error("what it sent was changed on the way, or is a recording")]
    Tampered,
    #[error("it is not encrypted, and this port takes plain text only from its own machine")]
    Plain,
    #[error("{0}")]
    Handshake(String),
    #[error("the message was seen before")]
    Replay,
    #[error("its first message is neither a request nor a reply")]
    Unasked,
    #[error("the {part} is not valid: {cause}")]
    Json { part: &'static str, cause: String },
    #[error("the message is over the limit of {0} bytes")]
    TooLarge(u64),
    #[error("it does not read what is sent to it")]
    Behind,
    #[error("not ZeroMQ as we speak it: {0}")]
    Zmtp(&'static str),
}

/// A slice's key. It never prints.
#[derive(Clone)]
pub struct Key {
    signing: Hmac<Sha256>,
    pre_shared: [u8; 32],
}

impl Key {
    pub fn new(key: &str) -> Self {
        let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        // HKDF's extraction, with this salt.
        let pre_shared = keyed(b"tpukernel noise").chain_update(key).finalize().into_bytes().into();
        Self { signing: keyed(key.as_bytes()), pre_shared }
    }

    pub(crate) fn pre_shared(&self) -> &[u8; 32] {
        &self.pre_shared
    }

    fn mac(&self, parts: [&Bytes; 4]) -> Hmac<Sha256> {
        parts.iter().fold(self.signing.clone(), Mac::chain_update)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.pre_shared == other.pre_shared
    }

    /// Signs again, after a change to one of the four JSON frames.
    pub fn sign(&self, message: &mut Message) {
        message.signature = hex::encode(self.mac(message.signed_parts()).finalize().into_bytes()).into();
    }

    /// The signature covers the four JSON frames. Routing and buffers ride along unsigned.
    pub fn verify(&self, message: &Message) -> Result<(), WireError> {
        let digest = digest(&message.signature)?;
        self.mac(message.signed_parts()).verify_slice(&digest).map_err(|_| WireError::Signature)
    }

    pub fn open(&self, frames: Frames) -> Result<Message, WireError> {
        let message = Message::from_frames(frames)?;
        self.verify(&message).map(|()| message)
    }
}

pub(crate) fn digest(signature: &[u8]) -> Result<[u8; 32], WireError> {
    let mut digest = [0; 32];
    hex::decode_to_slice(signature, &mut digest).map(|()| digest).map_err(|_| WireError::Signature)
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Message {
    pub routing: Frames,
    pub signature: Bytes,
    pub header: Bytes,
    pub parent: Bytes,
    pub metadata: Bytes,
    pub content: Bytes,
    pub buffers: Frames,
}

/// The header fields that routing needs. A missing parent has them all empty.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Header<'a> {
    #[serde(borrow)]
    pub msg_id: Cow<'a, str>,
    #[serde(borrow)]
    pub msg_type: Cow<'a, str>,
    #[serde(borrow)]
    pub session: Cow<'a, str>,
}

/// Apart from [`Header`], so that a message with an odd date can still be read.
#[derive(Deserialize)]
struct Dated {
    date: String,
}

fn parse<'a, T: Deserialize<'a>>(part: &'static str, json: &'a [u8]) -> Result<T, WireError> {
    serde_json::from_slice(json).map_err(|cause| WireError::Json { part, cause: format!("{:.200}", cause.to_string()) })
}

impl Message {
    /// Splits frames into their parts, without checking the signature.
    pub fn from_frames(mut routing: Frames) -> Result<Self, WireError> {
        let at = routing.iter().position(|frame| frame == DELIMITER).ok_or(WireError::Frames)?;
        let mut rest = routing.split_off(at).into_iter().skip(1);
        let mut next = || rest.next().ok_or(WireError::Frames);
        let (signature, header, parent, metadata, content) = (next()?, next()?, next()?, next()?, next()?);
        Ok(Self { routing, signature, header, parent, metadata, content, buffers: rest.collect() })
    }

    pub fn into_frames(self) -> Frames {
        let Self { routing: mut frames, signature, header, parent, metadata, content, buffers } = self;
        frames.reserve(6 + buffers.len());
        frames.extend([Bytes::from_static(DELIMITER), signature, header, parent, metadata, content]);
        frames.extend(buffers);
        frames
    }

    fn signed_parts(&self) -> [&Bytes; 4] {
        [&self.header, &self.parent, &self.metadata, &self.content]
    }

    /// When it was sent, by the sender's clock.
    pub fn date(&self) -> Result<String, WireError> {
        parse("header", &self.header).map(|Dated { date }| date)
    }

    pub fn header(&self) -> Result<Header<'_>, WireError> {
        parse("header", &self.header)
    }

    pub fn parent(&self) -> Result<Header<'_>, WireError> {
        parse("parent header", &self.parent)
    }

    pub fn metadata<'a, T: Deserialize<'a>>(&'a self) -> Result<T, WireError> {
        parse("metadata", &self.metadata)
    }

    pub fn content<'a, T: Deserialize<'a>>(&'a self) -> Result<T, WireError> {
        parse("content", &self.content)
    }

    pub fn with_routing(self, routing: Frames) -> Self {
        Self { routing, ..self }
    }

    pub fn with_buffers(self, buffers: Frames) -> Self {
        Self { buffers, ..self }
    }

    pub fn size(&self) -> usize {
        self.signed_parts().into_iter().chain(&self.buffers).map(Bytes::len).sum()
    }
}

/// Encodes one of our own values. They all have text keys, so this can't fail.
///
/// It keeps no spare room, which could be as much again, because queues are bounded by the lengths of what they hold.
pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).map_or(EMPTY, |json| json.into_boxed_slice().into())
}

/// The time as ipyparallel reads it: more than six digits of fraction would stay a string there.
pub fn now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true)
}

/// Originates signed messages.
#[derive(Debug)]
pub struct Session {
    pub key: Key,
    pub id: String,
    count: AtomicU64,
}

impl Session {
    pub fn new(key: Key) -> Self {
        Self::with_id(key, tpukernel_base::random_hex(16))
    }

    pub fn with_id(key: Key, id: String) -> Self {
        Self { key, id, count: AtomicU64::new(0) }
    }

    /// A message whose metadata and content are already JSON. It has no routing yet.
    pub fn encoded(&self, msg_type: &str, parent: Option<&Message>, metadata: Bytes, content: Bytes) -> Message {
        #[derive(Serialize)]
        struct FullHeader<'a> {
            msg_id: String,
            msg_type: &'a str,
            session: &'a str,
            username: &'a str,
            date: String,
            version: &'a str,
        }
        let msg_id = format!("{}_{}", self.id, self.count.fetch_add(1, Ordering::Relaxed));
        let header =
            FullHeader { msg_id, msg_type, session: &self.id, username: "tpukernel", date: now(), version: "5.4" };
        let parent = parent.map_or(EMPTY, |parent| parent.header.clone());
        let mut message = Message { header: to_json(&header), parent, metadata, content, ..Message::default() };
        self.key.sign(&mut message);
        message
    }

    /// A message with no metadata and no routing yet.
    pub fn message(&self, msg_type: &str, parent: Option<&Message>, content: &impl Serialize) -> Message {
        self.encoded(msg_type, parent, EMPTY, to_json(content))
    }

    /// A message that goes back the way `request` came.
    pub fn reply(&self, msg_type: &str, request: &Message, content: &impl Serialize) -> Message {
        self.message(msg_type, Some(request), content).with_routing(request.routing.clone())
    }
}
