//! What travels beside a request. A call's large buffers are read only as the controller asks for them.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::spawn_blocking;
use tpukernel_wire::Frames;
use tpukernel_wire::link::PART;
use tpukernel_wire::protocol::CellId;

/// What is read at once never crosses a multiple of this.
pub const STRETCH: u64 = 1 << 20;

/// Gives a stretch of the buffers, taken end to end, or nothing if they are gone.
pub type Read = Arc<dyn Fn(Range<u64>) -> BoxFuture<'static, Option<Bytes>> + Send + Sync>;

#[derive(Clone)]
pub enum Buffers {
    Held(Frames),
    Streamed { sizes: Vec<u64>, read: Read },
}

impl Default for Buffers {
    fn default() -> Self {
        Self::Held(Vec::new())
    }
}

/// One of a call's buffers.
pub enum Piece {
    Held(Bytes),
    /// What can no longer be read of it is sent as zeros, so whoever takes it must check a digest.
    File {
        path: PathBuf,
        size: u64,
    },
}

impl Piece {
    fn size(&self) -> u64 {
        match self {
            Self::Held(bytes) => bytes.len() as u64,
            Self::File { size, .. } => *size,
        }
    }

    fn read(&self, offset: u64, into: &mut [u8]) {
        match self {
            Self::Held(bytes) => into.copy_from_slice(&bytes[offset as usize..][..into.len()]),
            Self::File { path, .. } => drop(File::open(path).and_then(|file| file.read_exact_at(into, offset))),
        }
    }
}

/// `ends` has where each piece ends.
fn read_stretch(pieces: &[Piece], ends: &[u64], wanted: Range<u64>) -> Bytes {
    let mut stretch = vec![0; (wanted.end - wanted.start) as usize];
    let from_there = pieces.iter().zip(ends).skip(ends.partition_point(|end| *end <= wanted.start));
    for (piece, end) in from_there.take_while(|(piece, end)| *end - piece.size() < wanted.end) {
        let start = end - piece.size();
        let (from, to) = (start.max(wanted.start), wanted.end.min(*end));
        piece.read(from - start, &mut stretch[(from - wanted.start) as usize..(to - wanted.start) as usize]);
    }
    stretch.into()
}

impl Buffers {
    pub fn of_call(frames: Frames) -> Self {
        Self::of_pieces(frames.into_iter().map(Piece::Held).collect())
    }

    /// Streams them unless they are small. Small files are read at once.
    pub fn of_pieces(pieces: Vec<Piece>) -> Self {
        let sizes = Vec::from_iter(pieces.iter().map(Piece::size));
        let ends = Vec::from_iter(sizes.iter().scan(0, |end, size| {
            *end += size;
            Some(*end)
        }));
        let total = ends.last().copied().unwrap_or(0);
        if total <= PART as u64 {
            let mut all = read_stretch(&pieces, &ends, 0..total);
            return Self::Held(sizes.into_iter().map(|size| all.split_to(size as usize)).collect());
        }
        let all = Arc::new((pieces, ends));
        let read = move |wanted: Range<u64>| {
            let all = all.clone();
            spawn_blocking(move || read_stretch(&all.0, &all.1, wanted)).map(Result::ok).boxed()
        };
        Self::Streamed { sizes, read: Arc::new(read) }
    }

    /// Those that go with the request itself.
    pub fn held(&self) -> Frames {
        if let Self::Held(frames) = self { frames.clone() } else { Vec::new() }
    }
}

/// What the controller has asked for over one connection, and has not been sent.
#[derive(Default)]
pub struct Wants(VecDeque<(CellId, Range<u64>, Option<Read>)>);

impl Wants {
    pub fn add(&mut self, cell: CellId, wanted: Range<u64>, anew: bool, read: Option<Read>) {
        self.0.retain(|(other, ..)| !(anew && *other == cell));
        self.0.push_back((cell, wanted, read));
    }

    /// Begins to read the next stretch, which comes with its cell and its offset.
    pub fn next(&mut self) -> Option<BoxFuture<'static, (CellId, u64, Option<Bytes>)>> {
        let (cell, wanted, read) = self.0.pop_front()?;
        let (offset, end) =
            (wanted.start, wanted.end.min((wanted.start - wanted.start % STRETCH).saturating_add(STRETCH)));
        let reading = read.as_ref().map(|read| read(offset..end));
        if end < wanted.end && read.is_some() {
            self.0.push_front((cell, end..wanted.end, read));
        }
        Some(Box::pin(async move { (cell, offset, futures::future::OptionFuture::from(reading).await.flatten()) }))
    }
}
