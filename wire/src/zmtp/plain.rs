//! An engine's connections to ipyparallel's controller. That relays what it has not checked, so a wrong signature is no
//! cause to close one, and their owner checks each message.

use bytes::Bytes;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tpukernel_base::{Context, Error, Result};

use super::codec::{Decoder, Item};
use super::dialled::{CONNECT_TIMEOUT, Dialled};
use crate::Frames;

pub struct Plain(Dialled);

impl Plain {
    async fn connect(host: &str, port: u16, socket_type: &str, identity: &str) -> Result<Self> {
        let dial = async {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            let (reader, writer) = stream.into_split();
            let mut connection = Dialled::greet(reader, writer, socket_type, identity.as_bytes(), Decoder::unchecked());
            // The other side's READY must come before our first message. A subscriber then says what it wants.
            for _ in 0..if socket_type == "PUB" { 2 } else { 1 } {
                let item = connection.next_item().await.map_err(std::io::Error::other)?;
                item.ok_or_else(|| std::io::Error::other("it hung up"))?;
            }
            std::io::Result::Ok(Self(connection))
        };
        let dialled = timeout(CONNECT_TIMEOUT, dial).await;
        dialled
            .map_err(|_| Error::new(format!("no answer from {host}:{port}")))?
            .context(format_args!("can't reach {host}:{port}"))
    }

    /// With an empty identity, the other side makes one up.
    pub async fn dealer(host: &str, port: u16, identity: &str) -> Result<Self> {
        Self::connect(host, port, "DEALER", identity).await
    }

    /// It is subscribed to everything.
    pub async fn subscriber(host: &str, port: u16) -> Result<Self> {
        Self::connect(host, port, "SUB", "").await.inspect(|socket| socket.send(vec![Bytes::from_static(&[1])]))
    }

    /// Returns once the other side has subscribed. Unlike libzmq's, it drops nothing.
    pub async fn publisher(host: &str, port: u16) -> Result<Self> {
        Self::connect(host, port, "PUB", "").await
    }

    /// It never waits, so the owner limits its `backlog`. A cut shows in `receive`.
    pub fn send(&self, frames: Frames) {
        self.0.peer.send(frames);
    }

    /// The bytes that are unsent.
    pub fn backlog(&self) -> usize {
        self.0.peer.queued()
    }

    /// Waits until no more than this many are.
    pub fn has_room(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        self.0.has_room(bytes)
    }

    /// The next message, or `None` once the connection is cut or has broken a limit. It is safe to cancel.
    pub async fn receive(&mut self) -> Option<Frames> {
        loop {
            let item = self.0.next_item().await.inspect_err(|fault| log::warn!("left the controller: {fault}"));
            if let Item::Raw(frames) = item.ok()?? {
                return Some(frames);
            }
        }
    }

    /// Writes what has been sent, and then closes.
    pub async fn close(self) {
        self.0.close().await;
    }
}
