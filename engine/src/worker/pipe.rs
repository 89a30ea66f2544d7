//! A pipe that the worker or its children write text to.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tpukernel_wire::protocol::Stream;

use super::messages::Output;
use super::watched::watched;

/// As much as a pipe can hold.
const MOST: usize = 1 << 20;

pub struct Pipe {
    pub file: AsyncFd<File>,
    stream: Stream,
    pub job: Option<u64>,
    /// The start of a character whose end has not come.
    partial: Vec<u8>,
    pub closed: bool,
}

fn nonblocking(descriptor: OwnedFd) -> io::Result<File> {
    fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(descriptor.into())
}

impl Pipe {
    pub fn new(descriptor: OwnedFd, stream: Stream) -> io::Result<Self> {
        let file = watched(nonblocking(descriptor)?, Interest::READABLE)?;
        Ok(Self { file, stream, job: None, partial: Vec::new(), closed: false })
    }

    /// How much to read so as to take all that it holds now, and nothing that is written later.
    pub fn poll_held(&self, context: &mut Context) -> Poll<usize> {
        self.file.poll_read_ready(context).map(|ready| {
            let has_writers = ready.is_ok_and(|ready| !ready.ready().is_read_closed());
            let mut held: libc::c_int = 0;
            // SAFETY: the call writes one `c_int`, or nothing.
            let is_known = has_writers && unsafe { libc::ioctl(self.file.as_raw_fd(), libc::FIONREAD, &mut held) } == 0;
            if is_known { held as usize } else { MOST }
        })
    }

    /// Takes all that the pipe holds, or as much as a pipe can. `None` means that it held nothing.
    pub fn read(&mut self) -> Option<Output> {
        self.read_at_most(MOST)
    }

    pub fn read_at_most(&mut self, most: usize) -> Option<Output> {
        let mut bytes = std::mem::take(&mut self.partial);
        let before = bytes.len();
        self.closed = self.file.get_ref().take(most as u64).read_to_end(&mut bytes).is_ok_and(|len| len < most);
        let has_news = bytes.len() > before || (self.closed && before > 0);
        let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        self.partial = bytes.split_off(bytes.len() - if self.closed { 0 } else { unfinished });
        has_news.then(|| Output::Text {
            job: self.job,
            stream: self.stream,
            text: String::from_utf8_lossy(&bytes).into_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn what_is_written_after_a_look_waits_for_the_next() {
        let (reader, mut writer) = io::pipe().unwrap();
        let mut pipe = Pipe::new(reader.into(), Stream::Stdout).unwrap();
        writer.write_all(b"before").unwrap();
        let held = poll_fn(|context| pipe.poll_held(context)).await;
        writer.write_all(b"after").unwrap();
        assert!(matches!(pipe.read_at_most(held), Some(Output::Text { text, .. }) if text == "before"));
        assert_eq!((poll_fn(|context| pipe.poll_held(context)).await, pipe.closed), ("after".len(), false));
    }
}
