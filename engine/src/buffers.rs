//! Large buffers on their way to the worker. They are written once, into a file in memory that the worker maps, so
//! the engine never holds a copy and an array arrives without being copied again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use tpukernel_wire::Frames;

/// Arrays are used where they lie, so each starts on a cache line.
pub const ALIGNMENT: u64 = 64;

#[derive(Debug)]
pub enum Buffers {
    Inline(Frames),
    Shared {
        file: File,
        ranges: Vec<Range<u64>>,
    },
    /// They are on their way, from host to host.
    Coming,
    /// Says why no more of them will come.
    CutShort(String),
    /// Says why they could not be stored.
    Lost(String),
}

impl Default for Buffers {
    fn default() -> Self {
        Self::Inline(Vec::new())
    }
}

impl Buffers {
    /// All of the buffers, without reading those that are not used.
    pub fn frames(&self) -> io::Result<Frames> {
        match self {
            Self::Inline(frames) => Ok(frames.clone()),
            Self::Coming => Err(io::ErrorKind::WouldBlock.into()),
            Self::CutShort(why) | Self::Lost(why) => Err(io::Error::other(why.clone())),
            Self::Shared { file, ranges } => {
                // SAFETY: nothing else has the file yet, and the worker will map it copy-on-write.
                let all = Bytes::from_owner(unsafe { memmap2::Mmap::map(file) }?);
                Ok(ranges.iter().map(|range| all.slice(range.start as usize..range.end as usize)).collect())
            }
        }
    }

    pub fn keep_last(&mut self, count: usize) {
        match self {
            Self::Inline(frames) => drop(frames.drain(..frames.len().saturating_sub(count))),
            Self::Shared { ranges, .. } => drop(ranges.drain(..ranges.len().saturating_sub(count))),
            Self::Coming | Self::CutShort(_) | Self::Lost(_) => {}
        }
    }
}

/// Collects the parts of one item's buffers.
#[derive(Debug, Default)]
pub struct Collector(Buffers);

impl Collector {
    pub fn add(&mut self, buffer: usize, bytes: &[u8]) {
        if let Err(cause) = self.write(buffer, bytes) {
            self.0 = Buffers::Lost(format!("this host has no room for the data: {cause}"));
        }
    }

    fn write(&mut self, buffer: usize, bytes: &[u8]) -> io::Result<()> {
        if let Buffers::Inline(_) = self.0 {
            self.0 = Buffers::Shared { file: memory_file()?, ranges: Vec::new() };
        }
        let Buffers::Shared { file, ranges } = &mut self.0 else { return Ok(()) };
        if buffer >= ranges.len() {
            let end = ranges.last().map_or(0, |range| range.end);
            let start = if bytes.is_empty() { end } else { end.next_multiple_of(ALIGNMENT) };
            ranges.push(start..start);
        }
        if let Some(range) = ranges.last_mut() {
            file.write_all_at(bytes, range.end)?;
            range.end += bytes.len() as u64;
        }
        Ok(())
    }

    /// `inline` are the buffers that came with the item itself, which it has only if none came in parts.
    pub fn finish(self, inline: Frames) -> Buffers {
        if let Buffers::Inline(_) = self.0 { Buffers::Inline(inline) } else { self.0 }
    }
}

pub fn memory_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    if let Ok(fd) = nix::sys::memfd::memfd_create(c"tpukernel-buffers", nix::sys::memfd::MFdFlags::MFD_CLOEXEC) {
        return Ok(fd.into());
    }
    tempfile::tempfile()
}
