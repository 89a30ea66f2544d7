//! The notebook's side of `%pxsync`: a folder's files.
//!
//! A sync is two cells. The offer carries the folder's manifest, and each host answers with the numbers of the files
//! that it lacks. The delivery carries the manifest, those numbers and the files.
//! `engine/worker/transfer/sync.py` takes both.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tpukernel_base::text::size;
use tpukernel_base::{Context, Error, Result};
use tpukernel_wire::protocol::{Ending, Json, Task};
use tpukernel_wire::{Frames, to_json};

use crate::buffers::{Buffers, Piece};
use crate::imports;
use crate::listing::{self, LEAVE_OUT};

pub const MOST_BYTES: u64 = 512 << 20;

#[derive(Debug, Serialize)]
struct Entry {
    path: String,
    sha256: String,
    executable: bool,
    #[serde(skip)]
    size: u64,
}

/// A folder's files, less those that git would ignore. As JSON, it is the manifest.
#[derive(Debug, Serialize)]
pub struct Folder {
    root: PathBuf,
    /// The name that the user knows it by, which is not the root's if it is a link.
    name: String,
    files: Vec<Entry>,
    /// It has only what a script imports, so what else the hosts have of it stays.
    is_partial: bool,
}

fn entry(root: &Path, file: &Path, metadata: &Metadata) -> Result<Entry> {
    let Some(path) = file.strip_prefix(root).ok().and_then(Path::to_str) else {
        let message = format!("nothing was synced: the name of {} is not UTF-8", file.display());
        return Err(Error::new(message).hint("rename it, or list it in .gitignore"));
    };
    let executable = metadata.permissions().mode() & 0o100 != 0;
    Ok(Entry { path: path.into(), sha256: String::new(), executable, size: metadata.len() })
}

fn check_size(root: &Path, files: &[Entry]) -> Result<()> {
    let mut parts: BTreeMap<&str, u64> = BTreeMap::new();
    for file in files {
        *parts.entry(file.path.split('/').next().unwrap_or_default()).or_default() += file.size;
    }
    let total: u64 = parts.values().sum();
    let message = match parts.into_iter().max_by_key(|part| part.1) {
        None => format!("{} has no files, other than those that are ignored", root.display()),
        Some(_) if total <= MOST_BYTES => return Ok(()),
        Some((largest, bytes)) => {
            let (total, limit, bytes) = (size(total), size(MOST_BYTES), size(bytes));
            format!("{} holds {total}, of which `{largest}` is {bytes}, and the limit is {limit}", root.display())
        }
    };
    Err(Error::new(format!("nothing was synced: {message}")).hint(LEAVE_OUT))
}

/// With the size of what was read.
fn digest(file: &Path) -> io::Result<(String, u64)> {
    let mut hasher = Sha256::new();
    let size = io::copy(&mut File::open(file)?, &mut hasher)?;
    Ok((format!("{:x}", hasher.finalize()), size))
}

fn cant_read(file: &Path) -> String {
    format!("nothing was synced: can't read {}", file.display())
}

fn call(name: &str) -> Task {
    Task::Call { name: name.into(), arguments: Json::of(&serde_json::json!({})) }
}

impl Folder {
    /// Reads every file.
    pub fn scan(given: &Path) -> Result<Self> {
        let root = given.canonicalize().context(cant_read(given))?;
        if !root.is_dir() {
            let message = format!("nothing was synced: {} is not a folder", given.display());
            return Err(Error::new(message).hint("give the folder that it is in, such as `.`"));
        }
        let name = given.file_name().or(root.file_name()).and_then(|name| name.to_str());
        let Some(name) = name.filter(|_| root.to_str().is_some()).map(String::from) else {
            return Err(Error::new(format!("{} can't be synced", root.display())).hint(LEAVE_OUT));
        };
        let listed = listing::files(&root)?;
        Self::of(root, name, &listed, false)
    }

    /// What a script in this folder imports from there, if anything.
    pub fn beside(script: &Path, source: &str) -> Result<Option<Self>> {
        let script = script.canonicalize().context(cant_read(script))?;
        let Some(root) = script.parent().filter(|root| root.to_str().is_some()) else { return Ok(None) };
        let (name, listed) = (root.file_name().and_then(|name| name.to_str()), imports::beside(root, source)?);
        (!listed.is_empty()).then(|| Self::of(root.into(), name.unwrap_or("root").into(), &listed, true)).transpose()
    }

    fn of(root: PathBuf, name: String, listed: &listing::Files, is_partial: bool) -> Result<Self> {
        let mut files =
            listed.iter().map(|(file, metadata)| entry(&root, file, metadata)).collect::<Result<Vec<_>>>()?;
        check_size(&root, &files)?;
        for file in &mut files {
            let path = root.join(&file.path);
            (file.sha256, file.size) = digest(&path).context(cant_read(&path))?;
        }
        Ok(Self { root, name, files, is_partial })
    }

    /// The manifest, and then every file.
    pub fn whole(&self) -> Result<Frames> {
        let paths = self.files.iter().map(|file| self.root.join(&file.path));
        let files = paths.map(|path| fs::read(&path).context(cant_read(&path)).map(Bytes::from));
        [Ok(to_json(self))].into_iter().chain(files).collect()
    }

    pub fn offer(&self) -> (Task, Frames) {
        (call("sync.offer"), vec![to_json(self)])
    }

    /// The cell that follows the offer, which ended so. The hosts check each file against the manifest.
    pub fn delivery(&self, offered: &Ending) -> (Task, Buffers) {
        let answers = offered.values.iter().filter_map(|answer| answer.value.parse::<Vec<usize>>());
        let wanted: BTreeSet<usize> = answers.flatten().filter(|number| *number < self.files.len()).collect();
        let files = wanted.iter().map(|number| &self.files[*number]);
        let files = files.map(|file| Piece::File { path: self.root.join(&file.path), size: file.size });
        let lists = [to_json(self), to_json(&wanted)].map(Piece::Held);
        (call("sync.deliver"), Buffers::of_pieces(lists.into_iter().chain(files).collect()))
    }
}
