//! A push's bytes stay where they lie in Python, which hands over each stretch as it is wanted.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use futures::FutureExt;
use tokio::sync::oneshot;
use tpukernel_base::{Error, Result};
use tpukernel_wire::Frames;
use tpukernel_wire::link::PART;

use super::channel::Sender;
use super::messages::Event;
use crate::buffers::{Buffers, Read, STRETCH};

/// Of one job.
pub struct Uploads {
    job: u64,
    python: Sender,
    /// Python answers in order. `None` once the job is over.
    under_way: Mutex<Option<VecDeque<oneshot::Sender<Bytes>>>>,
    /// Of each stretch that has been read, by its start.
    checksums: Mutex<HashMap<u64, u64>>,
    has_changed: AtomicBool,
}

impl Uploads {
    pub fn new(job: u64, python: Sender) -> Arc<Self> {
        let (checksums, has_changed) = Default::default();
        Arc::new(Self { job, python, under_way: Mutex::new(Some(VecDeque::new())), checksums, has_changed })
    }

    fn under_way(&self) -> MutexGuard<'_, Option<VecDeque<oneshot::Sender<Bytes>>>> {
        self.under_way.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, Range { start, end }: Range<u64>) -> impl Future<Output = Option<Bytes>> + use<> {
        let (sender, stretch) = oneshot::channel();
        if let Some(under_way) = self.under_way().as_mut() {
            under_way.push_back(sender);
            self.python.send(self.job, &Event::Upload { start, end }, Vec::new());
        }
        stretch.map(move |stretch| stretch.ok().filter(|stretch| stretch.len() as u64 == end - start))
    }

    /// A stretch is read again when a host is routed round. If it then differs, hosts would end up with different data.
    async fn read_unchanged(self: Arc<Self>, wanted: Range<u64>, total: u64) -> Option<Bytes> {
        let start = wanted.start - wanted.start % STRETCH;
        let stretch = self.read(start..total.min(start.saturating_add(STRETCH)).max(start)).await?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&stretch);
        let first =
            *self.checksums.lock().unwrap_or_else(PoisonError::into_inner).entry(start).or_insert(hasher.finish());
        self.has_changed.fetch_or(first != hasher.finish(), Relaxed);
        let part = stretch.get((wanted.start - start) as usize..(wanted.end - start) as usize)?;
        (!self.has_changed.load(Relaxed)).then(|| stretch.slice_ref(part))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if !self.has_changed.load(Relaxed) {
            return Ok(());
        }
        Err(Error::new("a value changed while it was being pushed, so not every host has it")
            .hint("push it again, or push a copy that no thread writes to"))
    }

    pub async fn buffers(self: &Arc<Self>, sizes: Vec<u64>) -> Result<Buffers> {
        let (total, uploads) = (sizes.iter().sum(), self.clone());
        if total > PART as u64 {
            let read: Read = Arc::new(move |wanted| uploads.clone().read_unchanged(wanted, total).boxed());
            return Ok(Buffers::Streamed { sizes, read });
        }
        let all = if total == 0 { Some(Bytes::new()) } else { self.read(0..total).await };
        let mut all = all.ok_or_else(|| Error::new("nothing was sent: Python no longer has the data"))?;
        Ok(Buffers::Held(sizes.into_iter().map(|size| all.split_to(size as usize)).collect()))
    }

    /// Takes the answer to the oldest `Event::Upload`.
    pub fn take(&self, mut parts: Frames) {
        if let Some(asker) = self.under_way().as_mut().and_then(VecDeque::pop_front) {
            drop(asker.send(if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() }));
        }
    }

    pub fn close(&self) {
        self.under_way().take();
    }
}
