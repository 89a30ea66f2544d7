//! What a listener is: its kind of socket, its key and its limits.

use std::time::Duration;

use bytes::Bytes;

use super::codec;
use crate::{Frames, Key};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Router,
    Pub,
    /// Subscribed to everything.
    Sub,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Router => "ROUTER",
            Self::Pub => "PUB",
            Self::Sub => "SUB",
        }
    }

    pub(super) fn accepts(self, other: &[u8]) -> bool {
        matches!(
            (self, other),
            (Self::Router, b"DEALER" | b"ROUTER" | b"REQ")
                | (Self::Pub, b"SUB" | b"XSUB")
                | (Self::Sub, b"PUB" | b"XPUB")
        )
    }
}

#[derive(Debug, Clone)]
pub struct Options {
    pub kind: Kind,
    /// What a ROUTER that dials us will call us.
    pub identity: Bytes,
    /// Every message must be signed with it. With none, only small raw messages pass.
    pub key: Option<Key>,
    /// It takes encrypted connections too, with that key.
    pub encrypts: bool,
    /// It takes others only at a loopback address.
    pub is_plain_local: bool,
    /// The bytes that may wait for one peer.
    pub backlog: usize,
    pub handshake_timeout: Duration,
    /// How long a peer may take nothing while much waits for it.
    pub stall_timeout: Duration,
    /// Sent before closing on a wrong signature, so that an honest peer can say what is wrong.
    pub wrong_key_notice: Option<Frames>,
}

impl Options {
    pub fn new(kind: Kind, key: Option<Key>) -> Self {
        // Anyone can subscribe, so a subscriber gets less room than a peer that had to ask with the key.
        let backlog = if key.is_some() { codec::MESSAGE_LIMIT as usize } else { 256 << 20 };
        Self {
            kind,
            identity: Bytes::new(),
            key,
            encrypts: false,
            is_plain_local: false,
            backlog,
            handshake_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(30),
            wrong_key_notice: None,
        }
    }
}
