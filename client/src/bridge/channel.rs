//! Messages on the socket to Python.
//!
//! Each is a job's number and a count of frames, then each frame after its size, with numbers as 8 big-endian bytes.
//! The first frame is JSON, and the others are buffers.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};
use tpukernel_base::{Error, ErrorKind, Result};
use tpukernel_wire::{Frames, to_json};

use super::messages::{Event, Order};

/// With more bytes than this unread by Python, cells' output waits at the controller.
const MOST_UNREAD: usize = 16 << 20;

pub fn open(socket: std::os::unix::net::UnixStream) -> io::Result<(Sender, Receiver)> {
    socket.set_nonblocking(true)?;
    let (reader, writer) = UnixStream::from_std(socket)?.into_split();
    let ((messages, queue), unread) = (mpsc::unbounded_channel(), watch::Sender::new(0));
    tokio::spawn(write_messages(BufWriter::new(writer), queue, unread.clone()));
    Ok((Sender { messages, unread }, Receiver(BufReader::new(reader))))
}

struct Outgoing {
    job: u64,
    frames: Frames,
    can_wait: bool,
}

#[derive(Clone)]
pub struct Sender {
    messages: mpsc::UnboundedSender<Outgoing>,
    unread: watch::Sender<usize>,
}

impl Sender {
    /// If Python has gone, the `Receiver` says so.
    pub fn send(&self, job: u64, event: &Event, mut frames: Frames) {
        frames.insert(0, to_json(event));
        self.unread.send_modify(|unread| *unread += frames[0].len());
        let _ = self.messages.send(Outgoing { job, frames, can_wait: event.can_wait() });
    }

    pub async fn has_room(&self) {
        let _ = self.unread.subscribe().wait_for(|unread| *unread < MOST_UNREAD).await;
    }
}

async fn write_messages(
    mut out: BufWriter<OwnedWriteHalf>,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    unread: watch::Sender<usize>,
) -> io::Result<()> {
    let mut is_awaited = false;
    while let Some(Outgoing { job, frames, can_wait }) = queue.recv().await {
        let json_bytes = frames[0].len();
        out.write_u64(job).await?;
        out.write_u64(frames.len() as u64).await?;
        for frame in frames {
            out.write_u64(frame.len() as u64).await?;
            out.write_all(&frame).await?;
        }
        unread.send_modify(|unread| *unread -= json_bytes);
        is_awaited |= !can_wait;
        if is_awaited && queue.is_empty() {
            // What is about to follow goes in the same write, and Python wakes once.
            tokio::task::yield_now().await;
        }
        if is_awaited && queue.is_empty() {
            out.flush().await?;
            is_awaited = false;
        }
    }
    Ok(())
}

pub struct Receiver(BufReader<OwnedReadHalf>);

impl Receiver {
    /// The next order with its job and buffers, or `None` once Python has closed its end.
    pub async fn receive(&mut self) -> Result<Option<(u64, Order, Frames)>> {
        let Ok((job, mut frames)) = self.frames().await else { return Ok(None) };
        let json = if frames.is_empty() { Bytes::new() } else { frames.remove(0) };
        let order = serde_json::from_slice(&json).map_err(|cause| {
            Error::of(ErrorKind::Incompatible, format!("can't read what the Python package sent: {cause}"))
                .hint("it must be of the same release as the `tpukernel` command; after an upgrade, restart the kernel")
        })?;
        Ok(Some((job, order, frames)))
    }

    async fn frames(&mut self) -> io::Result<(u64, Frames)> {
        let (job, mut frames) = (self.0.read_u64().await?, Vec::new());
        for _ in 0..self.0.read_u64().await? {
            let (size, mut frame) = (self.0.read_u64().await?, Vec::new());
            frame.try_reserve_exact(size as usize)?;
            if (&mut self.0).take(size).read_to_end(&mut frame).await? as u64 != size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            frames.push(frame.into());
        }
        Ok((job, frames))
    }
}
