//! A DEALER connection to a registration port, on which every message is signed.

use tokio::net::TcpStream;
use tokio::time::timeout;
use tpukernel_base::{Error, ErrorKind, Result};

use super::codec::{Decoder, Item};
use super::dialled::{CONNECT_TIMEOUT, Dialled};
use crate::noise::{self, HandshakeError, Purpose};
use crate::{ConnectionFile, Message, WireError};

pub struct Socket {
    connection: Dialled,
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
        let decoder = Decoder::new(Some(file.key.clone()), false);
        if file.is_encrypted {
            let (opener, sealer) = noise::dial(&mut stream, &file.key, Purpose::Controller).await?;
            let (reader, writer) = stream.into_split();
            let (reader, writer) = (noise::Reader::new(reader, opener), noise::Writer::new(writer, sealer));
            return Ok(Self { connection: Dialled::greet(reader, writer, "DEALER", b"", decoder), local_ip });
        }
        let (reader, writer) = stream.into_split();
        let mut connection = Dialled::greet(reader, writer, "DEALER", b"", decoder);
        // libzmq hangs up on a message that comes before it has sent its own READY.
        connection.next_item().await.map_err(std::io::Error::other)?;
        Ok(Self { connection, local_ip })
    }

    /// It never waits. A cut shows in `receive`.
    pub fn send(&self, message: Message) {
        self.connection.peer.send(message.into_frames());
    }

    /// Waits until no more than this many bytes are unsent.
    pub fn has_room(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        self.connection.has_room(bytes)
    }

    /// The next message, whose signature has held, or `None` once the connection is cut. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Option<Message>, WireError> {
        while let Some(item) = self.connection.next_item().await? {
            if let Item::Signed(message) = item {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}
