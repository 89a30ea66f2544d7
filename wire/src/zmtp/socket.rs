//! A DEALER connection to our controller, with the listener's limits on what it takes.

use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tpukernel_base::{Error, ErrorKind, Result};

use super::codec::{Decoder, Item};
use super::listener::read_item;
use super::{Peer, PeerId};
use crate::noise::{self, HandshakeError, Purpose};
use crate::{ConnectionFile, Message, WireError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Its owner gives a silent connection up sooner.
const STALL: Duration = Duration::from_hours(1);

pub struct Socket {
    peer: Peer,
    writer: JoinHandle<()>,
    reader: Box<dyn AsyncRead + Unpin + Send>,
    decoder: Decoder,
    unread: Bytes,
    /// This side's.
    pub local_ip: std::net::IpAddr,
}

impl Socket {
    /// It is encrypted if the file says so, whatever the other side does. A wrong key is `Denied`.
    pub async fn connect(file: &ConnectionFile) -> Result<Self> {
        let address = format!("{}:{}", file.host, file.registration);
        match timeout(CONNECT_TIMEOUT, Self::dial(file)).await {
            Ok(Ok(socket)) => Ok(socket),
            Ok(Err(HandshakeError::WrongKey)) => Err(Self::refusal(file)),
            Ok(Err(cause)) => Err(Error::new(format!("can't reach {address}: {cause}"))),
            Err(_) => Err(Error::new(format!("no answer from {address}"))),
        }
    }

    pub fn refusal(ConnectionFile { host, registration, origin, .. }: &ConnectionFile) -> Error {
        Error::of(ErrorKind::Denied, format!("the controller at {host}:{registration} refused the key in {origin}"))
    }

    async fn dial(file: &ConnectionFile) -> Result<Self, HandshakeError> {
        let mut stream = TcpStream::connect((&file.host[..], file.registration)).await?;
        stream.set_nodelay(true)?;
        let local_ip = stream.local_addr()?.ip();
        let keys = if file.is_encrypted {
            Some(noise::dial(&mut stream, &file.key, Purpose::Controller).await?)
        } else {
            None
        };
        let (reader, writer) = stream.into_split();
        let (reader, mut writer): (Box<dyn AsyncRead + Unpin + Send>, Box<dyn AsyncWrite + Unpin + Send>) = match keys {
            Some((opener, sealer)) => {
                (Box::new(noise::Reader::new(reader, opener)), Box::new(noise::Writer::new(writer, sealer)))
            }
            None => (Box::new(reader), Box::new(writer)),
        };
        let peer = Peer::new(PeerId(0), usize::MAX, None);
        peer.begin_greeting();
        peer.end_greeting("DEALER", b"");
        let writing = peer.clone();
        let writer = tokio::spawn(async move { drop(writing.keep_writing(&mut writer, STALL).await) });
        let decoder = Decoder::new(Some(file.key.clone()), false);
        let mut socket = Self { peer, writer, reader, decoder, unread: Bytes::new(), local_ip };
        if !file.is_encrypted {
            // libzmq hangs up on a message that comes before it has sent its own READY.
            socket.next_item().await.map_err(std::io::Error::other)?;
        }
        Ok(socket)
    }

    /// It never waits. A cut shows in `receive`.
    pub fn send(&self, message: Message) {
        self.peer.send(message.into_frames());
    }

    /// Waits until no more than this many bytes are unsent.
    pub fn has_room(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        let peer = self.peer.clone();
        async move { peer.has_at_most(bytes).await }
    }

    async fn next_item(&mut self) -> Result<Option<Item>, WireError> {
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

    /// The next message, whose signature has held, or `None` once the connection is cut. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Option<Message>, WireError> {
        while let Some(item) = self.next_item().await? {
            if let Item::Signed(message) = item {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.writer.abort();
    }
}
