//! ZMTP's bytes. The decoder takes memory only as bytes arrive, and takes a message's buffers only after its
//! signature has held.

use bytes::{BufMut, Bytes, BytesMut};

use crate::{DELIMITER, Frames, Key, Message, WireError};

/// A whole message from a connection that has not shown the key.
pub const STRANGER_LIMIT: u64 = 16 << 20;
/// The JSON frames of any other message, and a whole output.
pub const JSON_LIMIT: u64 = 1 << 30;
/// A whole message, with its buffers.
pub const MESSAGE_LIMIT: u64 = 8 << 30;
pub const BUFFER_COUNT_LIMIT: usize = 1 << 20;
/// A command, a subscription or a heartbeat.
const RAW_LIMIT: u64 = 4096;
const HEAD_FRAMES: usize = 32;
const IDENTITY_LIMIT: usize = 255;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// The signature and the major version.
pub const GREETING_START: usize = 11;

/// Version 3.0, the NULL mechanism.
pub fn greeting() -> [u8; 64] {
    let mut greeting = [0; 64];
    (greeting[0], greeting[9], greeting[10]) = (0xff, 0x7f, 3);
    greeting[12..16].copy_from_slice(b"NULL");
    greeting
}

pub fn put_frame_header(out: &mut BytesMut, len: usize, more: bool) {
    put_header(out, len, if more { MORE } else { 0 });
}

fn put_header(out: &mut BytesMut, len: usize, flags: u8) {
    match u8::try_from(len) {
        Ok(short) => out.put_slice(&[flags, short]),
        Err(_) => {
            out.put_u8(flags | LONG);
            out.put_u64(len as u64);
        }
    }
}

pub fn command(name: &str, body: &[u8]) -> Bytes {
    let mut out = BytesMut::new();
    put_header(&mut out, 1 + name.len() + body.len(), COMMAND);
    out.put_u8(name.len() as u8);
    out.put_slice(name.as_bytes());
    out.put_slice(body);
    out.freeze()
}

pub fn ready(socket_type: &str, identity: &[u8]) -> Bytes {
    let mut body = Vec::new();
    for (name, value) in [("Socket-Type", socket_type.as_bytes()), ("Identity", identity)] {
        body.put_u8(name.len() as u8);
        body.put_slice(name.as_bytes());
        body.put_u32(value.len() as u32);
        body.put_slice(value);
    }
    command("READY", &body)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    Ready {
        socket_type: Bytes,
        identity: Bytes,
    },
    /// Holds the context to send back.
    Ping(Bytes),
    /// Its signature has held.
    Signed(Message),
    /// On a socket that takes no Jupyter messages.
    Raw(Frames),
}

enum State {
    Greeting,
    Header,
    Body { flags: u8, left: u64 },
}

/// How far a connection's messages can be believed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    Stranger,
    /// It has sent signed output, as anyone who subscribes to ours can, or it relays what others send.
    Publisher,
    /// It has sent a request or a reply with this signature.
    Proven(Bytes),
}

pub struct Decoder {
    /// With no key, messages are raw.
    key: Option<Key>,
    /// Of a raw message, its bytes and its frames.
    raw_limits: (u64, usize),
    takes_output: bool,
    state: State,
    ready: bool,
    standing: Standing,
    current: Vec<u8>,
    frames: Frames,
    /// The message whose signature has held, while its buffers arrive.
    verified: Option<Message>,
    declared: u64,
}

impl Decoder {
    /// With no key, only small messages pass. `takes_output` is for a SUB socket.
    pub fn new(key: Option<Key>, takes_output: bool) -> Self {
        Self {
            key,
            raw_limits: (RAW_LIMIT, HEAD_FRAMES),
            takes_output,
            state: State::Greeting,
            ready: false,
            standing: Standing::Stranger,
            current: Vec::new(),
            frames: Vec::new(),
            verified: None,
            declared: 0,
        }
    }

    /// For a connection that we have dialled, whose owner checks the signatures.
    pub fn unchecked() -> Self {
        let raw_limits = (MESSAGE_LIMIT, HEAD_FRAMES + BUFFER_COUNT_LIMIT);
        Self { raw_limits, standing: Standing::Publisher, ..Self::new(None, false) }
    }

    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    pub fn is_greeted(&self) -> bool {
        !matches!(self.state, State::Greeting)
    }

    /// The bytes held for an unfinished message.
    pub fn held(&self) -> u64 {
        let places = self.verified.as_ref().map_or(0, |message| message.buffers.len() * size_of::<Bytes>()) as u64;
        places
            + match self.state {
                State::Body { flags, left } if flags & COMMAND == 0 => self.declared - left,
                _ => self.declared + self.current.len() as u64,
            }
    }

    /// Consumes `input` up to the end of the next item, or all of it. After an error, the connection must be closed.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Item>, WireError> {
        loop {
            match self.state {
                State::Greeting => {
                    let complete = self.fill(input, 64);
                    check_greeting(&self.current)?;
                    if !complete {
                        return Ok(None);
                    }
                    self.current = Vec::new();
                    self.state = State::Header;
                }
                State::Header => {
                    let Some(&flags) = self.current.first().or(input.first()) else { return Ok(None) };
                    if !self.fill(input, if flags & LONG == 0 { 2 } else { 9 }) {
                        return Ok(None);
                    }
                    let len = self.current.drain(..).skip(1).fold(0, |len, byte| len << 8 | u64::from(byte));
                    self.admit(flags, len)?;
                    self.state = State::Body { flags, left: len };
                }
                State::Body { flags, left } => {
                    let (taken, rest) = input.split_at(left.min(input.len() as u64) as usize);
                    *input = rest;
                    let left = left - taken.len() as u64;
                    let body = if left == 0 && self.current.is_empty() {
                        Bytes::copy_from_slice(taken)
                    } else {
                        self.current.try_reserve(taken.len()).map_err(|_| WireError::Zmtp("out of memory"))?;
                        self.current.extend_from_slice(taken);
                        if left > 0 {
                            self.state = State::Body { flags, left };
                            return Ok(None);
                        }
                        std::mem::take(&mut self.current).into_boxed_slice().into()
                    };
                    self.state = State::Header;
                    let item =
                        if flags & COMMAND == 0 { self.frame(body, flags & MORE != 0)? } else { self.command(body)? };
                    if item.is_some() {
                        return Ok(item);
                    }
                }
            }
        }
    }

    fn fill(&mut self, input: &mut &[u8], len: usize) -> bool {
        let (taken, rest) = input.split_at(input.len().min(len - self.current.len()));
        self.current.extend_from_slice(taken);
        *input = rest;
        self.current.len() == len
    }

    fn admit(&mut self, flags: u8, len: u64) -> Result<(), WireError> {
        if flags & COMMAND != 0 {
            return if len > RAW_LIMIT { Err(WireError::TooLarge(RAW_LIMIT)) } else { Ok(()) };
        }
        if !self.ready {
            return Err(WireError::Zmtp("a message came before the handshake ended"));
        }
        let limit = match self.standing {
            _ if self.key.is_none() => self.raw_limits.0,
            Standing::Stranger => STRANGER_LIMIT,
            Standing::Proven(_) if self.verified.is_some() => MESSAGE_LIMIT,
            _ => JSON_LIMIT,
        };
        let too_many = match &self.verified {
            Some(message) => message.buffers.len() >= BUFFER_COUNT_LIMIT,
            None if self.key.is_none() => self.frames.len() >= self.raw_limits.1,
            None => self.frames.len() >= HEAD_FRAMES,
        };
        self.declared = self.declared.saturating_add(len);
        match () {
            () if self.declared > limit => Err(WireError::TooLarge(limit)),
            () if too_many => Err(WireError::Frames),
            () => Ok(()),
        }
    }

    fn frame(&mut self, body: Bytes, more: bool) -> Result<Option<Item>, WireError> {
        self.verified.as_mut().map_or(&mut self.frames, |message| &mut message.buffers).push(body);
        let head_is_complete = self.frames.len().checked_sub(6).is_some_and(|at| self.frames[at] == DELIMITER);
        if let Some(key) = self.key.as_ref().filter(|_| head_is_complete) {
            let message = key.open(std::mem::take(&mut self.frames))?;
            if self.standing == Standing::Stranger {
                self.standing = if self.takes_output { Standing::Publisher } else { standing_after(&message)? };
            }
            self.verified = Some(message);
        }
        if more {
            return Ok(None);
        }
        self.declared = 0;
        match self.verified.take() {
            Some(message) => Ok(Some(Item::Signed(message))),
            None if self.key.is_none() => Ok(Some(Item::Raw(std::mem::take(&mut self.frames)))),
            None => Err(WireError::Frames),
        }
    }

    fn command(&mut self, mut body: Bytes) -> Result<Option<Item>, WireError> {
        match (&take_sized(&mut body, 1)?[..], self.ready) {
            (b"READY", false) => {
                let (mut socket_type, mut identity) = (Bytes::new(), Bytes::new());
                while !body.is_empty() {
                    let (name, value) = (take_sized(&mut body, 1)?, take_sized(&mut body, 4)?);
                    if name.eq_ignore_ascii_case(b"socket-type") {
                        socket_type = value;
                    } else if name.eq_ignore_ascii_case(b"identity") {
                        identity = value;
                    }
                }
                if identity.len() > IDENTITY_LIMIT {
                    return Err(WireError::Zmtp("its identity is over 255 bytes"));
                }
                self.ready = true;
                Ok(Some(Item::Ready { socket_type, identity: Bytes::copy_from_slice(&identity) }))
            }
            (_, false) => Err(WireError::Zmtp("the handshake did not start with READY")),
            (b"PING", _) => Ok(Some(Item::Ping(body.slice(body.len().min(2)..body.len().min(18))))),
            (b"SUBSCRIBE", _) if self.key.is_none() => Ok(Some(Item::Raw(vec![[&[1], &body[..]].concat().into()]))),
            _ => Ok(None),
        }
    }
}

/// Our PUB sockets hand signed messages to anyone, so only a kind that is never published shows the key.
fn standing_after(message: &Message) -> Result<Standing, WireError> {
    match &*message.header()?.msg_type {
        // These are published too, yet an honest peer may start with one.
        "shutdown_reply" | "comm_open" | "comm_msg" | "comm_close" => Ok(Standing::Stranger),
        kind if kind.ends_with("_request") || kind.ends_with("_reply") => {
            Ok(Standing::Proven(message.signature.clone()))
        }
        _ => Err(WireError::Unasked),
    }
}

/// Checks as much of the greeting as has come, so that a wrong protocol is refused at its first byte.
fn check_greeting(start: &[u8]) -> Result<(), WireError> {
    if start.first().is_some_and(|byte| *byte != 0xff) || start.get(10).is_some_and(|major| *major < 3) {
        return Err(WireError::Zmtp("the greeting is not ZMTP 3"));
    }
    match start.get(12..17) {
        Some(mechanism) if mechanism != b"NULL\0" => Err(WireError::Zmtp("it asks for CURVE or another mechanism")),
        _ => Ok(()),
    }
}

/// Takes a value that follows its own big-endian length of `width` bytes.
fn take_sized(body: &mut Bytes, width: usize) -> Result<Bytes, WireError> {
    let len = body.get(..width).map(|len| len.iter().fold(0, |len, byte| len << 8 | usize::from(*byte)));
    let len = len.filter(|len| *len <= body.len() - width).ok_or(WireError::Zmtp("a command is cut short"))?;
    Ok(body.split_to(width + len).slice(width..))
}
