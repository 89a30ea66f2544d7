//! The private socket between the engine and its worker. `worker/channel.py` is its other end.
//!
//! A frame is a kind (1 byte), a job (8 bytes), a length (8 bytes) and that many bytes, little-endian.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};
use tpukernel_wire::to_json;

use super::watched::watched;
use crate::buffers::Buffers;

pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// JSON. The buffers before it belong to it.
pub const MESSAGE: u8 = 3;
pub const BUFFER: u8 = 4;
/// Comes with a file descriptor, and lists the ranges of that file that are buffers.
const SHARED: u8 = 5;

const HEADER: usize = 17;
const READ_SIZE: usize = 64 << 10;
/// More than any host has memory for.
const LONGEST_FRAME: u64 = 1 << 42;

pub struct Frame {
    pub kind: u8,
    pub job: u64,
    pub body: Bytes,
}

pub struct Channel {
    socket: AsyncFd<UnixStream>,
    scratch: Box<[u8]>,
    inbox: BytesMut,
    /// What the worker has sent with its frames.
    pub descriptors: VecDeque<OwnedFd>,
    outbox: VecDeque<(Bytes, Option<OwnedFd>)>,
    closed: bool,
    garbled: bool,
}

impl Channel {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: watched(socket, Interest::READABLE)?,
            scratch: vec![0; READ_SIZE].into(),
            inbox: BytesMut::new(),
            descriptors: VecDeque::new(),
            outbox: VecDeque::new(),
            closed: false,
            garbled: false,
        })
    }

    fn queue(&mut self, kind: u8, job: u64, body: Bytes, descriptor: Option<OwnedFd>) {
        let mut frame = BytesMut::with_capacity(HEADER + body.len().min(READ_SIZE));
        frame.put_u8(kind);
        frame.put_u64_le(job);
        frame.put_u64_le(body.len() as u64);
        let separate = (body.len() > READ_SIZE).then(|| (body.clone(), None));
        if separate.is_none() {
            frame.put(body);
        }
        self.outbox.push_back((frame.freeze(), descriptor));
        self.outbox.extend(separate);
    }

    pub fn send(&mut self, job: u64, message: Bytes, buffers: Buffers) {
        match buffers {
            Buffers::Inline(frames) => frames.into_iter().for_each(|frame| self.queue(BUFFER, job, frame, None)),
            Buffers::Shared { file, ranges } => {
                let ranges: Vec<[u64; 2]> = ranges.iter().map(|range| [range.start, range.end]).collect();
                self.queue(SHARED, job, to_json(&ranges), Some(file.into()));
            }
            Buffers::Coming | Buffers::CutShort(_) | Buffers::Lost(_) => {}
        }
        self.queue(MESSAGE, job, message, None);
        self.write();
    }

    /// Writes what the socket takes now.
    pub fn write(&mut self) {
        while let Some((bytes, descriptor)) = self.outbox.front_mut() {
            let raw = descriptor.as_ref().map(|descriptor| [descriptor.as_raw_fd()]);
            let control = raw.as_ref().map(|raw| ControlMessage::ScmRights(raw));
            match sendmsg::<()>(
                self.socket.as_raw_fd(),
                &[IoSlice::new(bytes)],
                control.as_slice(),
                MsgFlags::empty(),
                None,
            ) {
                Ok(written) if written == bytes.len() => drop(self.outbox.pop_front()),
                Ok(written) => {
                    bytes.advance(written);
                    *descriptor = None;
                }
                // macOS says EMSGSIZE when the buffer has no room for a descriptor.
                Err(Errno::EAGAIN | Errno::ENOBUFS | Errno::EMSGSIZE) => return,
                Err(Errno::EINTR) => {}
                Err(_) => self.outbox.clear(),
            }
        }
    }

    /// Waits until `write` can go on. The socket is not registered for writing otherwise, because each read by the
    /// worker would then wake the engine.
    pub fn room(&self) -> Option<impl Future<Output = ()> + use<>> {
        self.outbox.front()?;
        let copy = self.socket.get_ref().try_clone().and_then(|socket| watched(socket, Interest::WRITABLE));
        Some(async move {
            match copy {
                Ok(copy) => drop(copy.writable().await),
                // With no descriptor to spare, all that is left is to try again.
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        })
    }

    /// Reads once. Says whether there may be more.
    pub fn read(&mut self) -> bool {
        let mut control = nix::cmsg_space!([i32; 4]);
        let mut slices = [IoSliceMut::new(&mut self.scratch)];
        let (len, with_descriptors) =
            match recvmsg::<()>(self.socket.as_raw_fd(), &mut slices, Some(&mut control), MsgFlags::empty()) {
                Err(Errno::EAGAIN) => return false,
                Err(Errno::EINTR) => return true,
                Err(_) => (0, false),
                Ok(received) => {
                    let before = self.descriptors.len();
                    for message in received.cmsgs().into_iter().flatten() {
                        let ControlMessageOwned::ScmRights(raw) = message else { continue };
                        // SAFETY: the kernel has just made these descriptors for us.
                        for descriptor in raw.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }) {
                            let _ = fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
                            self.descriptors.push_back(descriptor);
                        }
                    }
                    (received.bytes, self.descriptors.len() > before)
                }
            };
        self.closed = len == 0;
        self.inbox.extend_from_slice(&self.scratch[..len]);
        // A read stops short at descriptors.
        len == READ_SIZE || with_descriptors
    }

    /// Reads once if there is something to read.
    pub fn poll_read(&mut self, context: &mut Context) -> Poll<()> {
        if self.closed || self.socket.poll_read_ready(context).is_pending() {
            return Poll::Pending;
        }
        if !self.read()
            && let Poll::Ready(Ok(mut ready)) = self.socket.poll_read_ready(context)
        {
            ready.clear_ready_matching(Ready::READABLE);
        }
        Poll::Ready(())
    }

    /// Fails, once, if what came is no frame. Nothing after that can be told apart, so it is all dropped.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, String> {
        if self.garbled {
            self.inbox.clear();
        }
        if self.inbox.first().is_some_and(|kind| !matches!(*kind, STDOUT | STDERR | MESSAGE | BUFFER)) {
            return self.give_up();
        }
        let Some(mut header) = self.inbox.get(..HEADER) else { return Ok(None) };
        let (kind, job, len) = (header.get_u8(), header.get_u64_le(), header.get_u64_le());
        let Some(len) = usize::try_from(len).ok().filter(|_| len < LONGEST_FRAME) else { return self.give_up() };
        if self.inbox.len() - HEADER < len {
            return Ok(None);
        }
        let body = self.inbox.split_to(HEADER + len).freeze().slice(HEADER..);
        if len > READ_SIZE {
            // Otherwise the inbox would keep the large allocation for ever.
            self.inbox = BytesMut::from(&self.inbox[..]);
        }
        Ok(Some(Frame { kind, job, body }))
    }

    fn give_up(&mut self) -> Result<Option<Frame>, String> {
        self.garbled = true;
        Err("something else wrote to the socket between them".into())
    }
}
