//! The resumable link between one of our engines and our controller. It does no I/O.
//!
//! Each side numbers what it sends and keeps it until the other acknowledges it, so a cut loses and repeats nothing.
//! Large buffers travel in parts, within a window, so heartbeats never wait behind a push.

use std::collections::VecDeque;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::protocol::Stamp;
use crate::{Frames, Message, Session, WireError, to_json};

pub const MSG_TYPE: &str = "tpukernel_link";

/// Buffers of up to this size travel with their item.
pub const PART: usize = 128 << 10;
const WINDOW: usize = 2 << 20;
/// What a message costs beyond its payload, so that many small ones fill the window too.
const OVERHEAD: usize = 256;

/// Stamps the messages of one connection, and checks those of the other side.
#[derive(Debug, Clone)]
pub struct Stamper {
    sent: Stamp,
    seen: u64,
}

impl Stamper {
    /// The controller draws a new `ticket` for every connection.
    pub fn new(ticket: u64) -> Self {
        Self { sent: Stamp { ticket, count: 0 }, seen: 0 }
    }

    pub fn stamp(&mut self) -> Stamp {
        self.sent.count += 1;
        self.sent
    }

    pub fn check(&mut self, stamp: Stamp) -> Result<(), WireError> {
        if stamp.ticket != self.sent.ticket || stamp.count <= self.seen {
            return Err(WireError::Replay);
        }
        self.seen = stamp.count;
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    stamp: Stamp,
    ack: u64,
    /// Heartbeats and bare acknowledgements have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    seq: Option<u64>,
    /// This message only carries more of that buffer of the next item.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part_of: Option<usize>,
}

#[derive(Debug)]
struct Item {
    /// The number of its first part. The item itself follows its last part.
    first: u64,
    parts: Vec<(usize, Bytes)>,
    content: Bytes,
    inline: Frames,
    size: usize,
}

impl Item {
    fn last(&self) -> u64 {
        self.first + self.parts.len() as u64
    }
}

#[derive(Debug)]
pub enum Received {
    /// An acknowledgement, or something that had come before.
    Nothing,
    /// More of one buffer of the next item.
    Part { buffer: usize, bytes: Bytes },
    /// An item, or a heartbeat. Its buffers are in the message unless they came as parts.
    Item(Message),
}

/// Collects parts in memory.
#[derive(Debug, Default)]
pub struct Parts(Vec<Vec<u8>>);

impl Parts {
    pub fn add(&mut self, buffer: usize, bytes: &[u8]) {
        match self.0.get_mut(buffer) {
            Some(started) => started.extend_from_slice(bytes),
            None => self.0.push(bytes.to_vec()),
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = Bytes> + use<> {
        std::mem::take(&mut self.0).into_iter().map(Bytes::from)
    }
}

#[derive(Debug, Default)]
pub struct Link {
    stamper: Option<Stamper>,
    spool: VecDeque<Item>,
    spooled: usize,
    numbered: u64,
    /// The highest number sent on this connection.
    sent: u64,
    in_flight: VecDeque<(u64, usize)>,
    in_flight_bytes: usize,
    received: u64,
    unacknowledged_bytes: usize,
    acknowledgement_limit: Option<u64>,
    last_acknowledged: u64,
}

impl Link {
    /// The highest number taken from the other side.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The highest number that the other side may forget.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledgement_limit.map_or(self.received, |limit| limit.min(self.received))
    }

    /// Makes the other side keep what it sent after this number. It stops sending once that fills its window.
    pub fn acknowledge_at_most(&mut self, limit: Option<u64>) {
        self.acknowledgement_limit = limit;
    }

    /// Sets where the other side's numbers stand: 0 for a new one, or what the log shows.
    pub fn set_received(&mut self, received: u64) {
        self.received = received;
    }

    /// The bytes that the other side has not acknowledged.
    pub fn spooled(&self) -> usize {
        self.spooled
    }

    /// Whether the item that `push` gave this number still waits for its acknowledgement.
    pub fn holds(&self, number: u64) -> bool {
        self.spool.front().is_some_and(|item| item.first <= number)
    }

    pub fn push(&mut self, content: Bytes, buffers: Frames) -> u64 {
        let buffer_bytes: usize = buffers.iter().map(Bytes::len).sum();
        let size = OVERHEAD + content.len() + buffer_bytes;
        let mut item = Item { first: self.numbered + 1, parts: Vec::new(), content, inline: Vec::new(), size };
        if buffer_bytes <= PART {
            item.inline = buffers;
        } else {
            for (index, buffer) in buffers.iter().enumerate() {
                let starts = (0..buffer.len().max(1)).step_by(PART);
                item.parts.extend(starts.map(|at| (index, buffer.slice(at..buffer.len().min(at + PART)))));
            }
        }
        self.numbered = item.last();
        self.spooled += size;
        self.spool.push_back(item);
        self.numbered
    }

    /// Goes on over a new connection, after the last number that the other side has.
    pub fn resume(&mut self, ticket: u64, acknowledged: u64) {
        self.disconnect();
        self.stamper = Some(Stamper::new(ticket));
        self.sent = acknowledged.min(self.numbered);
        self.acknowledge(self.sent);
    }

    pub fn disconnect(&mut self) {
        self.stamper = None;
        self.in_flight.clear();
        self.in_flight_bytes = 0;
    }

    fn acknowledge(&mut self, ack: u64) {
        while let Some(item) = self.spool.pop_front_if(|item| item.last() <= ack) {
            self.spooled -= item.size;
        }
        while let Some((_, size)) = self.in_flight.pop_front_if(|(seq, _)| *seq <= ack) {
            self.in_flight_bytes -= size;
        }
    }

    fn wrap(&mut self, session: &Session, seq: Option<u64>, part_of: Option<usize>, content: Bytes) -> Option<Message> {
        let metadata = Metadata { stamp: self.stamper.as_mut()?.stamp(), ack: self.acknowledged(), seq, part_of };
        self.last_acknowledged = metadata.ack;
        if metadata.ack == self.received {
            self.unacknowledged_bytes = 0;
        }
        Some(session.encoded(MSG_TYPE, None, to_json(&metadata), content))
    }

    /// A message that is worth nothing later, so it is neither numbered nor kept. `None` while disconnected.
    pub fn heartbeat(&mut self, session: &Session, content: Bytes) -> Option<Message> {
        self.wrap(session, None, None, content)
    }

    /// The next message to send, if there is one and the window has room.
    pub fn poll(&mut self, session: &Session) -> Option<Message> {
        self.stamper.as_ref()?;
        let next = self.spool.get(self.spool.partition_point(|item| item.last() <= self.sent));
        let Some(item) = next.filter(|_| self.in_flight_bytes < WINDOW) else {
            let has_news = self.acknowledged() == self.received || self.acknowledged() > self.last_acknowledged;
            let owes_acknowledgement = self.unacknowledged_bytes >= WINDOW / 4 && has_news;
            return owes_acknowledgement.then(|| self.heartbeat(session, Bytes::from_static(b"{}")))?;
        };
        let seq = item.first.max(self.sent + 1);
        let (part_of, content, buffers) = match item.parts.get((seq - item.first) as usize) {
            Some((buffer, bytes)) => (Some(*buffer), Bytes::from_static(b"{}"), vec![bytes.clone()]),
            None => (None, item.content.clone(), item.inline.clone()),
        };
        let message = self.wrap(session, Some(seq), part_of, content)?.with_buffers(buffers);
        self.sent = seq;
        self.in_flight.push_back((seq, message.size()));
        self.in_flight_bytes += message.size();
        Some(message)
    }

    /// Takes a message whose signature has held.
    pub fn receive(&mut self, mut message: Message) -> Result<Received, WireError> {
        let metadata: Metadata = message.metadata()?;
        self.stamper.as_mut().ok_or(WireError::Replay)?.check(metadata.stamp)?;
        self.acknowledge(metadata.ack.min(self.sent));
        if let Some(seq) = metadata.seq {
            self.unacknowledged_bytes += message.size();
            if seq <= self.received {
                return Ok(Received::Nothing);
            }
            self.received = seq;
        }
        Ok(match metadata.part_of {
            Some(buffer) => Received::Part { buffer, bytes: message.buffers.pop().unwrap_or_default() },
            None if message.content == "{}" => Received::Nothing,
            None => Received::Item(message),
        })
    }
}
