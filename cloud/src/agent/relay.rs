//! Hosts hand the runtime and the wheelhouse on to others, so that the user's uplink carries them once.
//!
//! A peer names a file by its digest, and checks what it gets against that. Our own binary, which is no secret, goes
//! to a plain shell. All else is encrypted, with a key that lasts for one `up`.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tpukernel_base::{Context, Error, Result};
use tpukernel_wire::Key;
use tpukernel_wire::noise::{self, Purpose};

use super::folder::{BINARY, Folder};
use super::requests::SharedFile;

const CONNECTING: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(60);

/// The agent itself waits for nothing else, so it has no runtime.
fn on_a_thread<T: Send + 'static>(
    work: impl Future<Output = io::Result<T>> + Send + 'static,
) -> std::thread::JoinHandle<io::Result<T>> {
    std::thread::spawn(|| tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
}

/// Serves the files, until the process ends, at the port that it returns.
pub fn share(folder: &Folder, at: SocketAddr, key: &str, files: Vec<SharedFile>) -> Result<u16> {
    let listener = std::net::TcpListener::bind(at).context(format_args!("can't listen on {at}"))?;
    let port = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).context("can't listen")?.port();
    let by_digest = Arc::new(HashMap::from_iter(files.into_iter().map(|file| (file.sha256, folder.join(&file.name)))));
    let key = Key::new(key);
    // A host that is not served here gets the files from the user's machine.
    on_a_thread::<()>(async move {
        let listener = TcpListener::from_std(listener)?;
        loop {
            tokio::spawn(serve(listener.accept().await?.0, key.clone(), by_digest.clone()));
        }
    });
    Ok(port)
}

async fn serve(mut stream: TcpStream, key: Key, by_digest: Arc<HashMap<String, PathBuf>>) -> io::Result<()> {
    let mut first = [0];
    timeout(SILENCE, stream.peek(&mut first)).await??;
    if first[0] != noise::PREFACE[0] {
        let (reader, writer) = stream.split();
        return hand_over(reader, writer, |digest| by_digest.get(digest).filter(|path| path.ends_with(BINARY))).await;
    }
    let (opener, sealer) =
        timeout(SILENCE, noise::accept(&mut stream, &key, Purpose::Files)).await?.map_err(io::Error::other)?;
    let (reader, writer) = stream.split();
    hand_over(noise::Reader::new(reader, opener), noise::Writer::new(writer, sealer), |digest| by_digest.get(digest))
        .await
}

async fn hand_over<'a>(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    find: impl Fn(&str) -> Option<&'a PathBuf>,
) -> io::Result<()> {
    let mut line = [0; 65];
    timeout(SILENCE, reader.read_exact(&mut line)).await??;
    let path = find(String::from_utf8_lossy(&line).trim()).ok_or(io::ErrorKind::NotFound)?;
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(1 << 20, File::open(path).await?), &mut writer)
        .await
        .map(drop)
}

/// A copy that is cut short is never used.
pub fn fetch(folder: &Folder, from: SocketAddr, key: &str, SharedFile { name, sha256 }: SharedFile) -> Result<()> {
    let (key, mut part) =
        (Key::new(key), tempfile::NamedTempFile::new_in(folder.path()).context("can't write a file")?);
    let path = folder.join(&name);
    let fetching = on_a_thread(async move {
        let mut stream = timeout(CONNECTING, TcpStream::connect(from)).await??;
        let (opener, sealer) =
            timeout(SILENCE, noise::dial(&mut stream, &key, Purpose::Files)).await?.map_err(io::Error::other)?;
        let (reader, writer) = stream.split();
        let (mut reader, mut writer) = (noise::Reader::new(reader, opener), noise::Writer::new(writer, sealer));
        writer.write_all(format!("{sha256}\n").as_bytes()).await?;
        writer.flush().await?;
        let mut hasher = Sha256::new();
        while let Some(bytes) = Some(timeout(SILENCE, reader.next()).await??).filter(|bytes| !bytes.is_empty()) {
            hasher.update(&bytes);
            io::Write::write_all(&mut part, &bytes)?;
        }
        match format!("{:x}", hasher.finalize()) == sha256 {
            true => Ok(part.persist(path).map(drop)?),
            false => Err(io::Error::other("the copy arrived damaged")),
        }
    });
    fetching.join().map_err(|_| Error::new("the copy failed"))?.context(format_args!("can't fetch {name} from {from}"))
}
