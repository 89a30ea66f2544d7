//! What `up` sends to hosts: one file, or a tar archive of several. It waits on disk, so its size costs no memory.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;
use tpukernel_base::{Context, Error, ErrorKind, Result, text};

/// How much is written at a time.
pub const CHUNK: usize = 256 << 10;
/// How long a receiver may take nothing.
pub const STALL: Duration = Duration::from_secs(120);
const SHOW_EVERY: Duration = Duration::from_millis(500);

/// One file of an archive.
pub enum Member<'a> {
    Bytes { name: &'a str, content: &'a [u8] },
    File { name: &'a str, path: PathBuf },
}

/// The receiver keeps it only if it has this size and digest, since tar can't tell that an archive was cut short.
pub struct Upload {
    file: File,
    pub size: u64,
    pub sha256: String,
}

impl Upload {
    pub fn of_bytes(content: &[u8]) -> Result<Self> {
        Self::written_by(|file| file.write_all(content).context("can't write a temporary file"))
    }

    /// The same members always give the same bytes.
    pub fn archive<'a>(members: impl IntoIterator<Item = Member<'a>>) -> Result<Self> {
        Self::written_by(|file| {
            let mut archive = tar::Builder::new(file);
            for member in members {
                match member {
                    Member::Bytes { name, content } => append(&mut archive, name, content.len() as u64, content)
                        .context(format_args!("can't pack {name}"))?,
                    Member::File { name, path } => File::open(&path)
                        .and_then(|file| append(&mut archive, name, file.metadata()?.len(), &file))
                        .context(format_args!("can't pack {}", path.display()))?,
                }
            }
            archive.finish().context("can't write a temporary file")
        })
    }

    fn written_by(write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<Self> {
        let file = tempfile::tempfile().context("can't make a temporary file")?;
        let mut buffered = BufWriter::new(&file);
        write(&mut buffered)?;
        buffered.rewind().context("can't write a temporary file")?;
        drop(buffered);
        let mut digest = Sha256::new();
        let size = io::copy(&mut &file, &mut digest).context("can't read a temporary file")?;
        Ok(Self { file, size, sha256: hex::encode(digest.finalize()) })
    }

    /// Writes all from `offset` on, and calls `show` with how far it is. If the receiver closes early, this ends well:
    /// the receiver's own answer says why. Several may run at once.
    pub async fn send(&self, offset: u64, to: &mut (impl AsyncWrite + Unpin), show: impl Fn(&str)) -> Result<()> {
        let (mut chunk, mut sent, began) = (vec![0; CHUNK], offset, Instant::now());
        let mut shown = began;
        show(&text::transfer(sent, self.size, 0.0));
        while sent < self.size {
            let chunk = &mut chunk[..(self.size - sent).min(CHUNK as u64) as usize];
            self.file.read_exact_at(chunk, sent).context("can't read a temporary file")?;
            match tokio::time::timeout(STALL, to.write_all(chunk)).await {
                Ok(Ok(())) => sent += chunk.len() as u64,
                Ok(Err(_closed)) => break,
                Err(_) => return Err(Error::of(ErrorKind::Unreachable, "nothing moved for two minutes")),
            }
            if shown.elapsed() >= SHOW_EVERY {
                shown = Instant::now();
                show(&text::transfer(sent, self.size, (sent - offset) as f64 / began.elapsed().as_secs_f64()));
            }
        }
        Ok(())
    }

    /// Where to go on, given the count of bytes that the receiver says it has. It is a whole number of chunks.
    pub fn offset_after(&self, said: &str) -> u64 {
        said.trim().parse().map_or(0, |has: u64| has.min(self.size) / CHUNK as u64 * CHUNK as u64)
    }
}

/// Repeats an attempt that was cut, for a quarter of a minute.
pub async fn despite_cuts<Attempt: Future<Output = Result<()>>>(attempt: impl FnMut() -> Attempt) -> Result<()> {
    attempt.retry(ExponentialBuilder::new().with_max_times(4)).when(|error| error.kind == ErrorKind::Unreachable).await
}

fn append(archive: &mut tar::Builder<impl Write>, name: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    // Python takes a file of 1970 badly in some places, such as a zip file.
    header.set_mtime(1_700_000_000);
    header.set_uid(0);
    header.set_gid(0);
    let mut content = content.take(size);
    archive.append_data(&mut header, name, &mut content)?;
    match content.limit() {
        0 => Ok(()),
        _ => Err(io::Error::other("it shrank while it was read")),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test]
    async fn an_archive_arrives_whole_and_is_the_same_each_time() {
        let (folder, long_name) = (tempfile::tempdir().unwrap(), "é".repeat(90) + ".whl");
        let (path, large) = (folder.path().join("large"), vec![7; 3 * CHUNK]);
        std::fs::write(&path, &large).unwrap();
        let pack = || {
            let small = Member::Bytes { name: "bin/small", content: b"abc" };
            Upload::archive([small, Member::File { name: &long_name, path: path.clone() }]).unwrap()
        };
        let (upload, mut received) = (pack(), Vec::new());
        upload.send(0, &mut received, |_| {}).await.unwrap();

        assert_eq!(upload.sha256, pack().sha256);
        assert_eq!((received.len() as u64, hex::encode(Sha256::digest(&received))), (upload.size, upload.sha256));
        tar::Archive::new(&received[..]).unpack(folder.path()).unwrap();
        assert_eq!(std::fs::read(folder.path().join("bin/small")).unwrap(), b"abc");
        assert_eq!(std::fs::read(folder.path().join(long_name)).unwrap(), large);
    }

    #[tokio::test(start_paused = true)]
    async fn the_rest_of_a_cut_upload_shows_its_pace() {
        let (upload, shown) = (Upload::of_bytes(&vec![7; 8 * CHUNK]).unwrap(), RefCell::new(Vec::new()));
        let (mut near, mut far) = tokio::io::duplex(CHUNK);
        let offset = upload.offset_after(&format!(" {}\n", 4 * CHUNK + 9));
        let slowly = async {
            for _ in 0..4 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                tokio::io::AsyncReadExt::read_exact(&mut far, &mut vec![0; CHUNK]).await.unwrap();
            }
        };
        tokio::join!(upload.send(offset, &mut near, |line| shown.borrow_mut().push(line.to_owned())), slowly)
            .0
            .unwrap();
        assert_eq!(shown.borrow()[..2], ["1 MiB of 2 MiB", "1 MiB of 2 MiB, 512 KiB/s, 1s left"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_receiver_that_takes_nothing_is_given_up() {
        let (mut near, _far) = tokio::io::duplex(1);
        let error = Upload::of_bytes(b"abc").unwrap().send(0, &mut near, |_| {}).await.unwrap_err();
        assert_eq!(error.kind, ErrorKind::Unreachable);
    }
}
