//! The sending side of one connection.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::codec;
use crate::WireError;

/// Larger frames are shared between queues rather than copied.
const COPY_BELOW: usize = 4096;
/// Room for a usual message's small frames.
const TAIL: usize = 1024;
/// A long queue grows by pieces of about this size, rather than by doubling.
const FULL_TAIL: usize = 56 << 10;
/// A peer that takes nothing for its listener's `stall_timeout` while this much waits is dropped.
const STALL_BACKLOG: usize = 16 << 20;
/// Past this much in [`Copies`], a subscriber that is further behind than the average is dropped.
const MOST_COPIED: usize = 128 << 20;

/// Names one connection. A peer that reconnects gets a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

/// What has been copied into the queues of all subscribers. Anyone can subscribe, any number of times.
#[derive(Debug, Default)]
pub(super) struct Copies {
    bytes: AtomicUsize,
    queues: AtomicUsize,
}

#[derive(Debug, Default)]
struct Queue {
    segments: VecDeque<Bytes>,
    tail: BytesMut,
    /// Includes what the writer has taken and not yet written.
    bytes: usize,
    /// The memory in `segments` and with the writer that is not shared with other queues.
    copied: usize,
    /// Its share of [`Copies::bytes`].
    counted: usize,
    closed: bool,
    overflowed: bool,
}

impl Queue {
    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.copied += self.tail.capacity();
            self.segments.push_back(std::mem::take(&mut self.tail).freeze());
        }
    }

    fn put(&mut self, bytes: Bytes) {
        self.bytes += bytes.len();
        if bytes.len() < COPY_BELOW {
            self.tail.extend_from_slice(&bytes);
            if self.tail.len() >= FULL_TAIL {
                self.seal();
            }
        } else {
            self.seal();
            self.segments.push_back(bytes);
        }
    }
}

#[derive(Debug)]
struct Shared {
    queue: Mutex<Queue>,
    backlog: usize,
    copies: Option<Arc<Copies>>,
    filled: Notify,
    flushed: Notify,
    closing: Notify,
}

impl Shared {
    fn recount(&self, queue: &mut Queue) {
        if let Some(copies) = &self.copies {
            let copied = queue.copied + queue.tail.capacity();
            copies.bytes.fetch_add(copied, Relaxed);
            copies.bytes.fetch_sub(std::mem::replace(&mut queue.counted, copied), Relaxed);
        }
    }

    fn is_too_long(&self, queue: &Queue) -> bool {
        let crowds_others = |copies: &Arc<Copies>| {
            let all = copies.bytes.load(Relaxed);
            all > MOST_COPIED && queue.counted.saturating_mul(copies.queues.load(Relaxed)) >= all
        };
        queue.bytes > self.backlog || self.copies.as_ref().is_some_and(crowds_others)
    }
}

#[derive(Debug, Clone)]
pub struct Peer {
    pub id: PeerId,
    /// The identity that the peer announced, else a random one.
    pub identity: Bytes,
    shared: Arc<Shared>,
}

impl Peer {
    pub(super) fn new(id: PeerId, backlog: usize, copies: Option<&Arc<Copies>>) -> Self {
        let copies = copies.cloned().inspect(|copies| _ = copies.queues.fetch_add(1, Relaxed));
        let (queue, filled, flushed, closing) = Default::default();
        let shared = Shared { queue, backlog, copies, filled, flushed, closing };
        Self { id, identity: Bytes::new(), shared: Arc::new(shared) }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.shared.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a message and never waits. A peer that is already over its backlog is closed instead.
    pub fn send(&self, frames: impl IntoIterator<Item = Bytes>) -> bool {
        self.enqueue(|queue| {
            let mut frames = frames.into_iter().peekable();
            queue.tail.reserve(TAIL);
            while let Some(frame) = frames.next() {
                let before = queue.tail.len();
                codec::put_frame_header(&mut queue.tail, frame.len(), frames.peek().is_some());
                queue.bytes += queue.tail.len() - before;
                queue.put(frame);
            }
        })
    }

    /// Up to the major version, after which a peer sends the whole of its own.
    pub(super) fn begin_greeting(&self) {
        self.send_encoded(Bytes::copy_from_slice(&codec::greeting()[..codec::GREETING_START]));
    }

    pub(super) fn end_greeting(&self, socket_type: &str, identity: &[u8]) {
        self.send_encoded(Bytes::copy_from_slice(&codec::greeting()[codec::GREETING_START..]));
        self.send_encoded(codec::ready(socket_type, identity));
    }

    pub(super) fn send_encoded(&self, bytes: Bytes) {
        self.enqueue(|queue| queue.put(bytes));
    }

    fn enqueue(&self, put: impl FnOnce(&mut Queue)) -> bool {
        let mut queue = self.queue();
        if queue.closed || self.shared.is_too_long(&queue) {
            queue.overflowed |= !queue.closed;
            drop(queue);
            self.close();
            return false;
        }
        put(&mut queue);
        self.shared.recount(&mut queue);
        self.shared.filled.notify_one();
        true
    }

    /// The bytes that wait to be written.
    pub fn queued(&self) -> usize {
        self.queue().bytes
    }

    /// Waits until no more than this many do.
    pub async fn has_at_most(&self, bytes: usize) {
        loop {
            let flushed = self.shared.flushed.notified();
            if self.queued() <= bytes {
                return;
            }
            flushed.await;
        }
    }

    /// Ends the connection and frees its queue.
    pub fn close(&self) {
        let mut queue = self.queue();
        if let Some(copies) = self.shared.copies.as_ref().filter(|_| !queue.closed) {
            copies.bytes.fetch_sub(queue.counted, Relaxed);
            copies.queues.fetch_sub(1, Relaxed);
        }
        *queue = Queue { closed: true, overflowed: queue.overflowed, ..Queue::default() };
        self.shared.closing.notify_one();
    }

    /// Waits for `close`.
    pub(super) async fn closed(&self) -> Result<(), WireError> {
        self.shared.closing.notified().await;
        if self.queue().overflowed { Err(WireError::Behind) } else { Ok(()) }
    }

    /// Writes what is queued now.
    pub(super) async fn flush(&self, socket: &mut (impl AsyncWrite + Unpin), stall: Duration) -> io::Result<()> {
        let (mut segments, copied) = {
            let mut queue = self.queue();
            queue.seal();
            (std::mem::take(&mut queue.segments), queue.copied)
        };
        while !segments.is_empty() {
            let slices: Vec<IoSlice> = segments.iter().take(64).map(|segment| IoSlice::new(segment)).collect();
            let mut written = match tokio::time::timeout(stall, socket.write_vectored(&slices)).await {
                Ok(written) => written?,
                Err(stalled) if self.queued() > STALL_BACKLOG => return Err(stalled.into()),
                Err(_) => 0,
            };
            let mut queue = self.queue();
            queue.bytes = queue.bytes.saturating_sub(written);
            while let Some(first) = segments.front_mut().filter(|_| written > 0) {
                let taken = written.min(first.len());
                first.advance(taken);
                written -= taken;
                segments.pop_front_if(|first| first.is_empty());
            }
        }
        loop {
            match tokio::time::timeout(stall, socket.flush()).await {
                Ok(flushed) => break flushed?,
                Err(stalled) if self.queued() > STALL_BACKLOG => return Err(stalled.into()),
                Err(_) => {}
            }
        }
        self.shared.flushed.notify_waiters();
        let mut queue = self.queue();
        queue.copied = queue.copied.saturating_sub(copied);
        self.shared.recount(&mut queue);
        Ok(())
    }

    /// Ends when the peer has gone or has stalled.
    pub(super) async fn keep_writing(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        stall: Duration,
    ) -> Result<(), WireError> {
        loop {
            match self.flush(socket, stall).await {
                Ok(()) => self.shared.filled.notified().await,
                Err(cause) if cause.kind() == io::ErrorKind::TimedOut => return Err(WireError::Behind),
                Err(_) => return Ok(()),
            }
        }
    }
}
