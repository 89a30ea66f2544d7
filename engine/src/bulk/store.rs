//! A push as far as it has come, in the file in memory that the worker will map.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use tokio::sync::watch;
use tpukernel_base::text::size;
use tpukernel_wire::protocol::Bulk;

use crate::buffers::{ALIGNMENT, Buffers, memory_file};
use crate::facts::memory;

/// The free memory is looked at this often, since the kernel would sooner kill the worker than fail a write.
const LOOK_EVERY: u64 = 64 << 20;

pub struct Store {
    pub token: u64,
    pub total: u64,
    file: File,
    /// Each buffer's place in the file, and where it ends in the stream.
    ranges: Vec<(Range<u64>, u64)>,
    filled: watch::Sender<u64>,
}

impl Store {
    pub fn new(Bulk { token, sizes }: &Bulk) -> io::Result<Self> {
        let (mut ranges, mut end, mut total) = (Vec::with_capacity(sizes.len()), 0_u64, 0_u64);
        for size in sizes {
            let start = if *size == 0 { Some(end) } else { end.checked_next_multiple_of(ALIGNMENT) };
            let range =
                start.and_then(|start| Some(start..start.checked_add(*size)?)).ok_or(io::ErrorKind::InvalidInput)?;
            (end, total) = (range.end, total + size);
            ranges.push((range, total));
        }
        let store = Self { token: *token, total, file: memory_file()?, ranges, filled: watch::Sender::new(0) };
        store.check_room().map(|()| store)
    }

    fn check_room(&self) -> io::Result<()> {
        let lacking = self.total - self.filled();
        match (lacking > LOOK_EVERY).then(memory::available).flatten().filter(|free| *free < lacking) {
            Some(free) => {
                Err(io::Error::other(format!("it takes {} more, and {} are free", size(lacking), size(free))))
            }
            None => Ok(()),
        }
    }

    pub fn filled(&self) -> u64 {
        *self.filled.borrow()
    }

    /// The places in the file of a stretch of the stream, each with the part of the stretch that lies there.
    fn places(&self, offset: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let (first, end) = (self.ranges.partition_point(|(_, end)| *end <= offset), offset + length as u64);
        let in_stream =
            self.ranges[first..].iter().map(|(range, end)| (range.start, end - (range.end - range.start)..*end));
        in_stream.take_while(move |(_, part)| part.start < end).map(move |(place, part)| {
            let start = part.start.max(offset);
            (place + start - part.start, (start - offset) as usize..(part.end.min(end) - offset) as usize)
        })
    }

    /// Takes what is new of these bytes, unless there would be a gap before them.
    pub fn add(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let filled = self.filled();
        let Some(new) = filled.checked_sub(offset).and_then(|known| bytes.get(known as usize..)) else { return Ok(()) };
        let new = &new[..new.len().min((self.total - filled) as usize)];
        self.places(filled, new.len()).try_for_each(|(place, part)| self.file.write_all_at(&new[part], place))?;
        self.filled.send_replace(filled + new.len() as u64);
        if self.filled() / LOOK_EVERY > filled / LOOK_EVERY { self.check_room() } else { Ok(()) }
    }

    /// Waits until there is something at `offset`, and reads as much as there is, up to `most`.
    pub async fn read(&self, offset: u64, most: usize) -> io::Result<Vec<u8>> {
        let filled = *self.filled.subscribe().wait_for(|filled| *filled > offset).await.map_err(io::Error::other)?;
        let mut bytes = vec![0; most.min((filled - offset) as usize)];
        self.places(offset, bytes.len())
            .try_for_each(|(place, part)| self.file.read_exact_at(&mut bytes[part], place))?;
        Ok(bytes)
    }

    /// The worker maps the file copy-on-write, so it can still be read from here.
    pub fn buffers(&self) -> io::Result<Buffers> {
        let ranges = self.ranges.iter().map(|(range, _)| range.clone()).collect();
        Ok(Buffers::Shared { file: self.file.try_clone()?, ranges })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_buffers_are_whole_however_the_stream_is_cut_and_repeated() {
        for mut dice in (0..300).map(fastrand::Rng::with_seed) {
            let sizes = Vec::from_iter((0..dice.usize(0..8)).map(|_| dice.u64(0..3) * dice.u64(0..100)).chain([1]));
            let stream = Vec::from_iter((0..sizes.iter().sum()).map(|_: u64| dice.u8(..)));
            let store = Store::new(&Bulk { token: 0, sizes: sizes.clone() }).unwrap();
            while store.filled() < store.total {
                let start = dice.usize(0..stream.len());
                store.add(start as u64, &stream[start..dice.usize(start..=stream.len())]).unwrap();
            }
            let (frames, start) = (store.buffers().unwrap().frames().unwrap(), dice.usize(0..stream.len()));
            assert_eq!(Vec::from_iter(frames.iter().map(|frame| frame.len() as u64)), sizes);
            assert_eq!(
                (frames.concat(), &store.read(start as u64, 1000).await.unwrap()[..]),
                (stream.clone(), &stream[start..])
            );
        }
    }

    #[test]
    fn one_that_no_memory_holds_is_refused_before_it_comes() {
        assert!(Store::new(&Bulk { token: 0, sizes: vec![u64::MAX, 1] }).is_err());
        assert_eq!(Store::new(&Bulk { token: 0, sizes: vec![1 << 50] }).is_err(), cfg!(target_os = "linux"));
    }
}
