//! What travels beside a request. A call's large buffers are read only as the controller asks for them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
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

impl Buffers {
    /// Streams them unless they are small.
    pub fn of_call(frames: Frames) -> Self {
        let sizes: Vec<u64> = frames.iter().map(|frame| frame.len() as u64).collect();
        if sizes.iter().sum::<u64>() <= PART as u64 {
            return Self::Held(frames);
        }
        let ends = Vec::from_iter(sizes.iter().scan(0, |end, size| {
            *end += size;
            Some(*end)
        }));
        let read = move |wanted: Range<u64>| -> BoxFuture<_> {
            let mut stretch = Vec::with_capacity((wanted.end - wanted.start) as usize);
            for (frame, end) in frames.iter().zip(&ends).skip(ends.partition_point(|end| *end <= wanted.start)) {
                let start = end - frame.len() as u64;
                if start >= wanted.end {
                    break;
                }
                stretch.extend_from_slice(
                    &frame[wanted.start.saturating_sub(start) as usize..(wanted.end.min(*end) - start) as usize],
                );
            }
            Box::pin(std::future::ready(Some(stretch.into())))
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
