//! Accepts connections and turns what they send into events.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, timeout, timeout_at};

use super::admission::Budget;
use super::codec::{self, Decoder, Item, Standing};
use super::{Admission, Kind, Options, Peer, PeerId};
use crate::noise::{self, HandshakeError, Opener, Purpose, Sealer};
use crate::{Frames, Message, WireError};

/// A stranger that lets more than this wait for it gets no answers to its pings.
const PONG_BACKLOG: usize = 4096;
/// What is read at once. A stranger then lets the others have their turn.
const READ: usize = 128 << 10;
const STRANGER_READ: usize = 4096;
const LATE: WireError = WireError::Zmtp("the handshake did not end in time");

#[derive(Debug)]
pub enum Event {
    Connected(Peer),
    /// Its signature has held. Its routing does not include the sender's identity.
    Message(PeerId, Message),
    /// A subscription or a heartbeat.
    Raw(PeerId, Frames),
    /// Follows every `Connected`.
    Closed(PeerId),
}

/// Serves `listener` until the task is dropped. Each event carries `tag`, so listeners can share one channel.
pub async fn serve<T>(listener: TcpListener, options: Options, admission: Admission, tag: T, events: Sender<(T, Event)>)
where
    T: Copy + Send + Sync + 'static,
{
    let server = Arc::new(Server { options, admission, tag, events });
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                let peer = server.admission.enter(&server.options);
                tokio::spawn(server.clone().connection(socket, peer));
                // Lets a connection that was closed to make room give up its file descriptor.
                tokio::task::yield_now().await;
            }
            Err(cause) => {
                server.admission.warn(format_args!("can't accept a connection: {cause}"));
                server.admission.make_room();
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}

fn is_loopback(address: std::net::SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

struct Server<T> {
    options: Options,
    admission: Admission,
    tag: T,
    events: Sender<(T, Event)>,
}

impl<T: Copy> Server<T> {
    async fn connection(self: Arc<Self>, mut socket: TcpStream, peer: Peer) {
        let _ = socket.set_nodelay(true);
        let address = socket.peer_addr();
        let mut connected = false;
        if let Err(fault) = self.converse(&mut socket, &peer, &mut connected).await {
            let from = address.map_or("a peer".into(), |address| address.to_string());
            self.admission.warn(format_args!("closed the connection from {from}: {fault}"));
        }
        peer.close();
        drop(socket);
        self.admission.leave(peer.id);
        if connected {
            self.emit(Event::Closed(peer.id)).await;
        }
    }

    async fn converse(&self, socket: &mut TcpStream, peer: &Peer, connected: &mut bool) -> Result<(), WireError> {
        let keys = tokio::select! {
            ended = peer.closed() => return ended,
            keys = timeout(self.options.handshake_timeout, self.choose_keys(socket)) => keys.map_err(|_| LATE)?,
        };
        match keys {
            Ok(Some((opener, sealer))) => {
                let (reader, writer) = socket.split();
                self.exchange(noise::Reader::new(reader, opener), noise::Writer::new(writer, sealer), peer, connected)
                    .await
            }
            Ok(None) if self.options.is_plain_local && !socket.local_addr().is_ok_and(is_loopback) => {
                Err(WireError::Plain)
            }
            Ok(None) => {
                let (reader, writer) = socket.split();
                self.exchange(reader, writer, peer, connected).await
            }
            Err(HandshakeError::Io(_)) => Ok(()),
            Err(fault) => Err(WireError::Handshake(fault.to_string())),
        }
    }

    /// The first byte tells an encrypted connection from a plain one.
    async fn choose_keys(&self, socket: &mut TcpStream) -> Result<Option<(Opener, Sealer)>, HandshakeError> {
        let Some(key) = self.options.key.as_ref().filter(|_| self.options.encrypts) else { return Ok(None) };
        let mut first = [0];
        match socket.peek(&mut first).await? {
            0 => Err(HandshakeError::Io(std::io::ErrorKind::UnexpectedEof.into())),
            _ if first[0] == noise::PREFACE[0] => {
                Box::pin(noise::accept(socket, key, Purpose::Controller)).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    async fn exchange(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        peer: &Peer,
        connected: &mut bool,
    ) -> Result<(), WireError> {
        peer.begin_greeting();
        let ended = tokio::select! {
            biased;
            ended = peer.closed() => ended,
            ended = peer.keep_writing(&mut writer, self.options.stall_timeout) => ended,
            ended = self.keep_reading(&mut reader, peer, connected) => ended,
        };
        if let Some(notice) = self.options.wrong_key_notice.clone().filter(|_| ended == Err(WireError::Signature)) {
            peer.send(notice);
            let _ = timeout(Duration::from_secs(1), peer.flush(&mut writer, self.options.stall_timeout)).await;
        }
        ended
    }

    async fn emit(&self, event: Event) {
        let _ = self.events.send((self.tag, event)).await;
    }

    async fn keep_reading(
        &self,
        socket: &mut (impl AsyncRead + Unpin),
        peer: &Peer,
        connected: &mut bool,
    ) -> Result<(), WireError> {
        let mut decoder = Decoder::new(self.options.key.clone(), self.options.kind == Kind::Sub);
        let deadline = Instant::now() + self.options.handshake_timeout;
        let (mut trusted, mut has_greeted) = (false, false);
        loop {
            let read = read_item(socket, &mut decoder);
            let read = if *connected { read.await } else { timeout_at(deadline, read).await.unwrap_or(Err(LATE)) };
            let Some((mut item, rest)) = read? else { return Ok(()) };
            // libzmq hangs up on seeing another mechanism, so it must name its own first, for the log to say why.
            if !has_greeted && decoder.is_greeted() {
                peer.end_greeting(self.options.kind.name(), &self.options.identity);
                has_greeted = true;
            }
            let mut rest = &rest[..];
            loop {
                trusted = trusted || self.account(peer, &decoder)?;
                let Some(complete) = item else { break };
                self.take(complete, peer, connected).await?;
                item = decoder.next(&mut rest)?;
            }
            if *decoder.standing() == Standing::Stranger {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Says whether the peer has shown the key.
    fn account(&self, peer: &Peer, decoder: &Decoder) -> Result<bool, WireError> {
        let budget = match decoder.standing() {
            Standing::Stranger => Budget::Unsigned,
            Standing::Publisher => Budget::Output,
            Standing::Proven(signature) => return self.admission.trust(peer.id, signature).map(|()| true),
        };
        self.admission.update(peer.id, budget, decoder.held());
        Ok(false)
    }

    async fn take(&self, item: Item, peer: &Peer, connected: &mut bool) -> Result<(), WireError> {
        match item {
            Item::Ready { socket_type, identity } => {
                self.emit(Event::Connected(self.greet(peer, &socket_type, identity)?)).await;
                *connected = true;
            }
            Item::Ping(context) if peer.queued() < PONG_BACKLOG => peer.send_encoded(codec::command("PONG", &context)),
            Item::Ping(_) => {}
            Item::Signed(message) => self.emit(Event::Message(peer.id, message)).await,
            Item::Raw(frames) => self.emit(Event::Raw(peer.id, frames)).await,
        }
        Ok(())
    }

    fn greet(&self, peer: &Peer, socket_type: &[u8], identity: Bytes) -> Result<Peer, WireError> {
        if !self.options.kind.accepts(socket_type) {
            return Err(WireError::Zmtp("its socket type does not fit this port"));
        }
        if self.options.kind == Kind::Sub {
            peer.send([Bytes::from_static(&[1])]);
        }
        let mut peer = peer.clone();
        peer.identity = if identity.is_empty() { tpukernel_base::random_hex(12).into() } else { identity };
        Ok(peer)
    }
}

/// Reads once. Returns the first item that this completes and the bytes after it, or `None` once the connection has
/// ended. All connections of a thread share one read buffer, so an idle one holds no memory.
pub(super) async fn read_item(
    socket: &mut (impl AsyncRead + Unpin),
    decoder: &mut Decoder,
) -> Result<Option<(Option<Item>, Vec<u8>)>, WireError> {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ]));
    let most = if *decoder.standing() == Standing::Stranger { STRANGER_READ } else { READ };
    poll_fn(|context| {
        BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::new(&mut buffer[..most]);
            match ready!(Pin::new(&mut *socket).poll_read(context, &mut buffer)) {
                Ok(()) if !buffer.filled().is_empty() => {}
                Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                    return Poll::Ready(Err(WireError::Tampered));
                }
                _ => return Poll::Ready(Ok(None)),
            }
            let mut input = buffer.filled();
            Poll::Ready(decoder.next(&mut input).map(|item| Some((item, input.to_vec()))))
        })
    })
    .await
}
