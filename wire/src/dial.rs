//! Dialling ipyparallel's controller with the `zeromq` crate, which never reconnects: when a socket ends, its owner dials a new one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::Receiver;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;
use tpukernel_base::{Context, Error, Result};
use zeromq::util::PeerIdentity;
use zeromq::{
    DealerRecvHalf, DealerSocket, Socket, SocketEvent, SocketOptions, SocketRecv, SocketSend, SubSocket, XPubSocket,
    ZmqMessage,
};

use crate::Frames;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Connects a socket of any type, and returns it with the events that tell when it was cut.
pub async fn connect<S: Socket>(host: &str, port: u16, identity: Option<&str>) -> Result<(S, Receiver<SocketEvent>)> {
    let attempt = async {
        // The crate retries a refused connection for its whole timeout and then hides the cause, so knock first.
        let address: SocketAddr = {
            let knock = tokio::net::TcpStream::connect((host, port)).await;
            knock.and_then(|socket| socket.peer_addr()).map_err(|cause| cause.to_string())?
        };
        let mut options = SocketOptions::default();
        if let Some(identity) = identity {
            let identity = PeerIdentity::try_from(Bytes::copy_from_slice(identity.as_bytes()));
            options.peer_identity(identity.map_err(|cause| cause.to_string())?);
        }
        let mut socket = S::with_options(options);
        let events = socket.monitor();
        socket.connect(&format!("tcp://{address}")).await.map_err(|cause| cause.to_string())?;
        Ok::<_, String>((socket, events))
    };
    match tokio::time::timeout(CONNECT_TIMEOUT, attempt).await {
        Ok(connected) => connected.context(format_args!("can't reach {host}:{port}")),
        Err(_) => Err(Error::new(format!("no answer from {host}:{port}"))),
    }
}

/// Completes when the socket that `events` came with is cut. Something must be polling its `recv`.
pub async fn cut(events: &mut Receiver<SocketEvent>) {
    while events.next().await.is_some_and(|event| !matches!(event, SocketEvent::Disconnected(_))) {}
}

/// One DEALER connection. Sending never waits, so the owner limits what it has in flight.
pub struct Dealer {
    outbox: UnboundedSender<Frames>,
    writer: Writer,
    reader: DealerRecvHalf,
    events: Receiver<SocketEvent>,
}

impl Dealer {
    pub async fn connect(host: &str, port: u16, identity: Option<&str>) -> Result<Self> {
        let (socket, events) = connect::<DealerSocket>(host, port, identity).await?;
        let (mut sender, reader) = socket.split();
        let (outbox, mut queue) = unbounded_channel::<Frames>();
        let writer = tokio::spawn(async move {
            while let Some(Ok(message)) = queue.recv().await.map(ZmqMessage::try_from) {
                if sender.send(message).await.is_err() {
                    return;
                }
            }
        });
        Ok(Self { outbox, writer: Writer(writer), reader, events })
    }

    pub fn send(&self, frames: Frames) {
        let _ = self.outbox.send(frames);
    }

    /// The next message, or `None` once the connection is cut. It is safe to cancel.
    pub async fn recv(&mut self) -> Option<Frames> {
        tokio::select! {
            biased;
            message = self.reader.recv() => message.ok().map(ZmqMessage::into_vec),
            () = cut(&mut self.events) => None,
        }
    }

    /// Writes what has been sent, and then closes.
    pub async fn close(mut self) {
        drop(self.outbox);
        let _ = (&mut self.writer.0).await;
    }
}

/// A task that ends with its socket's owner.
struct Writer(JoinHandle<()>);

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// One SUB connection, subscribed to everything.
pub struct Subscriber(SubSocket, Receiver<SocketEvent>);

impl Subscriber {
    pub async fn connect(host: &str, port: u16) -> Result<Self> {
        let (mut socket, events) = connect::<SubSocket>(host, port, None).await?;
        socket.subscribe("").await.context(format_args!("can't subscribe at {host}:{port}"))?;
        Ok(Self(socket, events))
    }

    /// The next message, or `None` once the connection is cut. It is safe to cancel.
    pub async fn recv(&mut self) -> Option<Frames> {
        tokio::select! {
            biased;
            message = self.0.recv() => message.ok().map(ZmqMessage::into_vec),
            () = cut(&mut self.1) => None,
        }
    }
}

/// One connection to a subscriber. Unlike a PUB socket it drops nothing, so the owner limits its backlog.
pub struct Publisher {
    outbox: UnboundedSender<Frames>,
    writer: Writer,
    /// The bytes that wait, and word that they have become fewer.
    backlog: Arc<(AtomicUsize, Notify)>,
}

fn size(frames: &Frames) -> usize {
    frames.iter().map(Bytes::len).sum()
}

impl Publisher {
    /// Returns once the other side has subscribed.
    pub async fn connect(host: &str, port: u16) -> Result<Self> {
        let (mut socket, mut events) = connect::<XPubSocket>(host, port, None).await?;
        if !matches!(tokio::time::timeout(CONNECT_TIMEOUT, socket.recv()).await, Ok(Ok(_))) {
            return Err(Error::new(format!("{host}:{port} did not subscribe")));
        }
        let (outbox, mut queue) = unbounded_channel::<Frames>();
        let backlog = Arc::new((AtomicUsize::new(0), Notify::new()));
        let shared = backlog.clone();
        let writer = tokio::spawn(async move {
            loop {
                let frames = tokio::select! {
                    frames = queue.recv() => frames.unwrap_or_default(),
                    Ok(_) = socket.recv() => continue,
                    () = cut(&mut events) => return,
                };
                let bytes = size(&frames);
                let Ok(message) = ZmqMessage::try_from(frames) else { return };
                if socket.send(message).await.is_err() {
                    return;
                }
                shared.0.fetch_sub(bytes, Ordering::Relaxed);
                shared.1.notify_one();
            }
        });
        Ok(Self { outbox, writer: Writer(writer), backlog })
    }

    pub fn send(&self, frames: Frames) {
        self.backlog.0.fetch_add(size(&frames), Ordering::Relaxed);
        let _ = self.outbox.send(frames);
    }

    pub fn backlog(&self) -> usize {
        self.backlog.0.load(Ordering::Relaxed)
    }

    /// Gives `false` once the connection is cut and, if `of_backlog`, `true` when that has shrunk. It is safe to cancel.
    pub async fn progress(&self, of_backlog: bool) -> bool {
        tokio::select! {
            () = self.outbox.closed() => false,
            () = self.backlog.1.notified(), if of_backlog => true,
        }
    }

    /// Writes what has been sent, and then closes.
    pub async fn close(mut self) {
        drop(self.outbox);
        let _ = (&mut self.writer.0).await;
    }
}
