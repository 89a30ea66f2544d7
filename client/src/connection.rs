//! One encrypted connection to the controller. When it is cut, its owner opens another.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::timeout;
use tpukernel_base::{Error, ErrorKind, Result, process};
use tpukernel_wire::link::Stamper;
use tpukernel_wire::protocol::{self, Envelope, Reply, Request};
use tpukernel_wire::zmtp::Socket;
use tpukernel_wire::{ConnectionFile, Frames, Key, Message, Session, WireError, to_json};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The call of replies that answer no request.
pub const UNASKED: u64 = 0;

/// What the greeting of every release has, whatever else it holds.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum AnyGreeting {
    Hello { version: u32 },
}

pub struct Connection {
    socket: Socket,
    session: Session,
    stamper: Stamper,
    pub epoch: String,
}

fn unreachable(why: String) -> Error {
    Error::of(ErrorKind::Unreachable, format!("the controller is not answering: {why}"))
        .hint("see `tpukernel status`; `tpukernel up` starts a controller that has stopped")
}

impl Connection {
    pub async fn open(path: &Path, client: &str) -> Result<Self> {
        // Only an engine tells a hopeless file from one that may yet be put right.
        let file = ConnectionFile::read(path).map_err(|error| error.with_kind(ErrorKind::Other))?;
        let wrong_key = |error: Error| {
            let hint = "that file is from another or an earlier slice; `tpukernel status` shows the current one";
            error.with_kind(ErrorKind::Other).hint(hint)
        };
        // In plain text it only finds out what is there.
        let mut socket = Socket::connect(&file).await.map_err(|error| match error.kind {
            ErrorKind::Denied => wrong_key(error),
            _ => unreachable(error.message),
        })?;
        let session = Session::new(file.key.clone());
        let hello = Request::Hello { version: protocol::VERSION, client: client.into(), user: process::whoami() };
        let envelope = Envelope { call: UNASKED, stamp: None };
        socket.send(session.encoded(protocol::REQUEST, None, to_json(&envelope), to_json(&hello)));

        let address = format!("{}:{}", file.host, file.registration);
        let foreign = || {
            Error::new(format!("{address} is not a tpukernel controller"))
                .hint("start it with `tpukernel controller`, or use ipyparallel's own client")
        };
        let greeting = match timeout(ANSWER_TIMEOUT, socket.receive()).await {
            Ok(Ok(Some(greeting))) => greeting,
            Ok(Ok(None)) | Err(_) => return Err(unreachable(format!("{address} is silent"))),
            Ok(Err(WireError::Signature)) => return Err(wrong_key(Socket::refusal(&file))),
            Ok(Err(_)) => return Err(foreign()),
        };
        if let Ok(AnyGreeting::Hello { version }) = greeting.content() {
            protocol::check_version(version, "the slice's controller", "this tpukernel")?;
        }
        match greeting.content() {
            Ok(Reply::Hello { .. }) if !file.is_encrypted => Err(file.lacks_encryption()),
            Ok(Reply::Hello { ticket, epoch, .. }) => {
                Ok(Self { socket, session, stamper: Stamper::new(ticket), epoch })
            }
            Ok(Reply::Refused(error)) => Err(error),
            _ => Err(foreign()),
        }
    }

    pub fn key(&self) -> &Key {
        &self.session.key
    }

    pub fn send(&mut self, call: u64, request: &Request, buffers: Frames) {
        let envelope = Envelope { call, stamp: Some(self.stamper.stamp()) };
        self.socket.send(
            self.session.encoded(protocol::REQUEST, None, to_json(&envelope), to_json(request)).with_buffers(buffers),
        );
    }

    /// Waits until no more than this many bytes are unsent.
    pub fn has_room(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        self.socket.has_room(bytes)
    }

    /// The next reply with its call and buffers, or `None` once the connection is cut. It is safe to cancel.
    pub async fn receive(&mut self) -> Option<(u64, Reply, Frames)> {
        loop {
            let message = self.socket.receive().await.unwrap_or_else(|fault| {
                log::warn!("dropped the connection to the controller: {fault}");
                None
            })?;
            match self.open_reply(message) {
                Ok(reply) => return Some(reply),
                Err(fault) => log::warn!("dropped a reply: {fault}"),
            }
        }
    }

    fn open_reply(&mut self, message: Message) -> Result<(u64, Reply, Frames), WireError> {
        let envelope: Envelope = message.metadata()?;
        self.stamper.check(envelope.stamp.ok_or(WireError::Replay)?)?;
        Ok((envelope.call, message.content()?, message.buffers))
    }
}
