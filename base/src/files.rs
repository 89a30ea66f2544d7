//! Files that only their owner can read, and that a reader never sees half-written.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Context, Error, ErrorKind, Result};

pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context(format_args!("can't create {}", path.display()))
}

/// Replaces `path` in one step, creating its folder if needed.
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    create_private_dir(folder)?;
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write().context(format_args!("can't write {}", path.display()))
}

pub fn append_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

/// The last `lines` lines of a log, or nothing if it can't be read.
pub fn tail(path: &Path, lines: usize) -> String {
    crate::text::last_lines(&String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()), lines).to_owned()
}

/// A file's bytes, or `None` if there is no such file. Any other failure is an error.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).context(format_args!("can't read {}", path.display())),
    }
}

/// Removes a folder with all that it holds, if there is one.
pub fn remove_dir_if_present(path: &Path) -> Result<()> {
    match std::fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.context(format_args!("can't remove {}", path.display())),
    }
}

/// JSON with its `format` beside its own fields.
pub fn versioned(format: u32, value: &impl Serialize) -> String {
    let mut json = serde_json::json!(value);
    json["format"] = format.into();
    format!("{json:#}\n")
}

/// Reads what `versioned` wrote. `remedy` is the hint for a file that is damaged.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, format: u32, remedy: &str) -> Result<Option<T>> {
    let Some(bytes) = read_if_present(path)? else { return Ok(None) };
    let damaged = |cause| Error::of(ErrorKind::Damaged, format!("{} is damaged: {cause}", path.display())).hint(remedy);
    let stored: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
    if stored["format"].as_u64().is_some_and(|found| found > format.into()) {
        return Err(Error::of(ErrorKind::Incompatible, format!("{} is from a newer tpukernel", path.display()))
            .hint("upgrade tpukernel"));
    }
    serde_json::from_value(stored).map(Some).map_err(damaged)
}
