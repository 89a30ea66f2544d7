//! A connection that we have dialled, with the listener's limits on what it takes. It never reconnects.

use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

use super::codec::{Decoder, Item};
use super::listener::read_item;
use super::{Peer, PeerId};
use crate::WireError;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Its owner gives a silent connection up sooner.
const STALL: Duration = Duration::from_hours(1);

pub struct Dialled {
    /// Sending never waits, so the owner limits what it has in flight. A cut shows in `next_item`.
    pub peer: Peer,
    writer: JoinHandle<()>,
    reader: Box<dyn AsyncRead + Unpin + Send>,
    decoder: Decoder,
    unread: Bytes,
}

impl Dialled {
    pub fn greet(
        reader: impl AsyncRead + Unpin + Send + 'static,
        mut writer: impl AsyncWrite + Unpin + Send + 'static,
        socket_type: &str,
        identity: &[u8],
        decoder: Decoder,
    ) -> Self {
        let peer = Peer::new(PeerId(0), usize::MAX, None);
        peer.begin_greeting();
        peer.end_greeting(socket_type, identity);
        let writing = peer.clone();
        let writer = tokio::spawn(async move { drop(writing.keep_writing(&mut writer, STALL).await) });
        Self { peer, writer, reader: Box::new(reader), decoder, unread: Bytes::new() }
    }

    /// Waits until no more than this many bytes are unsent.
    pub fn has_room(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        let peer = self.peer.clone();
        async move { peer.has_at_most(bytes).await }
    }

    /// `None` once the connection is cut. It is safe to cancel.
    pub async fn next_item(&mut self) -> Result<Option<Item>, WireError> {
        loop {
            let mut rest = &self.unread[..];
            let item = self.decoder.next(&mut rest)?;
            self.unread.advance(self.unread.len() - rest.len());
            if item.is_some() {
                return Ok(item);
            }
            let Some((item, rest)) = read_item(&mut self.reader, &mut self.decoder).await? else { return Ok(None) };
            self.unread = rest.into();
            if item.is_some() {
                return Ok(item);
            }
        }
    }

    /// Writes what has been sent, and then closes.
    pub async fn close(mut self) {
        tokio::select! {
            () = self.peer.has_at_most(0) => {}
            _cut = &mut self.writer => {}
        }
    }
}

impl Drop for Dialled {
    fn drop(&mut self) {
        self.writer.abort();
    }
}
