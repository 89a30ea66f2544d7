//! The two halves of an encrypted connection. An idle one holds no buffer.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Opener, Sealer};

const AT_ONCE: usize = 128 << 10;
/// Smaller pieces are joined, so that they share a record.
const JOINED_BELOW: usize = 8 << 10;

pub struct Reader<R> {
    inner: R,
    opener: Opener,
    plain: Bytes,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(inner: R, opener: Opener) -> Self {
        Self { inner, opener, plain: Bytes::new() }
    }

    /// Afterwards `plain` is empty only at the end.
    fn poll_fill(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; AT_ONCE]));
        BUFFER.with_borrow_mut(|buffer| {
            while self.plain.is_empty() {
                let (mut sealed, mut plain) = (ReadBuf::new(buffer), Vec::new());
                ready!(Pin::new(&mut self.inner).poll_read(context, &mut sealed))?;
                if sealed.filled().is_empty() {
                    break;
                }
                self.opener
                    .open(sealed.filled(), &mut plain)
                    .map_err(|fault| io::Error::new(io::ErrorKind::InvalidData, fault))?;
                self.plain = plain.into();
            }
            Poll::Ready(Ok(()))
        })
    }

    /// What has come, without a copy. It is empty at the end, and safe to cancel.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        poll_fn(|context| self.poll_fill(context)).await.map(|()| std::mem::take(&mut self.plain))
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Reader<R> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(context))?;
        let length = self.plain.len().min(out.remaining());
        out.put_slice(&self.plain[..length]);
        self.plain.advance(length);
        if self.plain.is_empty() {
            self.plain = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

/// What it has taken goes out only with the next write, or a flush.
pub struct Writer<W> {
    inner: W,
    sealer: Sealer,
    sealed: Bytes,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    pub fn new(inner: W, sealer: Sealer) -> Self {
        Self { inner, sealer, sealed: Bytes::new() }
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for Writer<W> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, plain: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(plain)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let (mut sealed, mut joined, mut taken) = (Vec::new(), Vec::new(), 0);
        let mut seal = |plain: &[u8]| self.sealer.seal(plain, &mut sealed).map_err(io::Error::other);
        for piece in pieces {
            let piece = &piece[..piece.len().min(2 * AT_ONCE - taken)];
            taken += piece.len();
            match piece.len() {
                _ if pieces.len() == 1 => seal(piece)?,
                ..JOINED_BELOW => joined.extend_from_slice(piece),
                _ => seal(&std::mem::take(&mut joined)).and_then(|()| seal(piece))?,
            }
        }
        seal(&joined)?;
        self.sealed = sealed.into();
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { inner, sealed, .. } = &mut *self;
        while !sealed.is_empty() {
            match ready!(Pin::new(&mut *inner).poll_write(context, sealed))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => sealed.advance(written),
            }
        }
        *sealed = Bytes::new();
        Pin::new(inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
