//! Bulk between engines. Over an encrypted connection, one sends a token and an offset, each in 8 big-endian bytes,
//! and the other sends the stream from there, as it gets it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tpukernel_wire::Key;
use tpukernel_wire::noise::{self, Purpose};

use super::store::Store;

/// For a connection and its handshake. TCP tries twice in that time.
const PATIENCE: Duration = Duration::from_secs(3);
/// The host that asks may have got its order sooner than this one.
const EARLY: Duration = Duration::from_secs(10);
/// Past this many, the oldest connection is closed.
const MOST_CONNECTIONS: usize = 64;
const AT_ONCE: usize = 256 << 10;

/// The push that this host has, or is getting.
pub type Offer = watch::Receiver<Option<Arc<Store>>>;

pub async fn serve(listener: TcpListener, key: Key, offer: Offer) {
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        match listener.accept().await {
            Ok((stream, _)) => oldest_first.push_back(tasks.spawn(hand_over(stream, key.clone(), offer.clone()))),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|task| !task.is_finished());
        if oldest_first.len() > MOST_CONNECTIONS {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
    }
}

async fn hand_over(mut stream: TcpStream, key: Key, mut offer: Offer) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (opener, sealer) =
        timeout(PATIENCE, noise::accept(&mut stream, &key, Purpose::Relay)).await?.map_err(io::Error::other)?;
    let (reader, writer) = stream.split();
    let (mut reader, mut writer) = (noise::Reader::new(reader, opener), noise::Writer::new(writer, sealer));
    let asked = timeout(PATIENCE, reader.read_u128()).await??;
    let (token, mut offset) = ((asked >> 64) as u64, asked as u64);
    let is_it = |store: &Option<Arc<Store>>| store.as_ref().is_some_and(|store| store.token == token);
    let store = timeout(EARLY, offer.wait_for(is_it))
        .await?
        .map_err(io::Error::other)?
        .clone()
        .ok_or(io::ErrorKind::NotFound)?;
    let sending = async {
        while offset < store.total {
            let bytes = store.read(offset, AT_ONCE).await?;
            writer.write_all(&bytes).await?;
            writer.flush().await?;
            offset += bytes.len() as u64;
        }
        Ok(())
    };
    tokio::select! {
        sent = sending => sent,
        _ = reader.next() => Ok(()),
        _ = offer.wait_for(|store| !is_it(store)) => Ok(()),
    }
}

#[derive(Debug)]
pub enum Setback {
    Source(io::Error),
    NoRoom(io::Error),
}

/// Returns once the store is full.
pub async fn fetch(address: SocketAddr, key: Key, store: Arc<Store>) -> Result<(), Setback> {
    let mut offset = store.filled();
    let asking = async {
        let mut stream = TcpStream::connect(address).await?;
        let (opener, mut sealer) = noise::dial(&mut stream, &key, Purpose::Relay).await.map_err(io::Error::other)?;
        let mut asked = Vec::new();
        sealer.seal(&[store.token, offset].map(u64::to_be_bytes).concat(), &mut asked).map_err(io::Error::other)?;
        stream.write_all(&asked).await.map(|()| noise::Reader::new(stream, opener))
    };
    let mut reader = timeout(PATIENCE, asking).await.map_err(io::Error::from).flatten().map_err(Setback::Source)?;
    while store.filled() < store.total {
        let bytes = reader.next().await.map_err(Setback::Source)?;
        if bytes.is_empty() {
            return Err(Setback::Source(io::ErrorKind::UnexpectedEof.into()));
        }
        store.add(offset, &bytes).map_err(Setback::NoRoom)?;
        offset += bytes.len() as u64;
        // The next host should not wait until this one has read all that there is.
        tokio::task::yield_now().await;
    }
    Ok(())
}
