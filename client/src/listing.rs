//! Which of a folder's files go to the hosts. In a repository git says, since only it knows what it tracks.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ignore::{DirEntry, WalkBuilder};
use tpukernel_base::{Error, Result};

const MOST_FILES: usize = 20_000;
const NEVER_SYNCED: [&str; 3] = [".git", "__pycache__", ".ipynb_checkpoints"];
pub const LEAVE_OUT: &str = "sync the folder that has the code, or list what to leave out in .gitignore or .ignore";

pub type Files = BTreeMap<PathBuf, Metadata>;

fn is_wanted(entry: &DirEntry) -> bool {
    let is_environment =
        entry.file_type().is_some_and(|kind| kind.is_dir()) && entry.path().join("pyvenv.cfg").exists();
    !is_environment && !NEVER_SYNCED.iter().any(|name| entry.file_name() == *name)
}

/// A link that leads nowhere or in a circle, or a file that went while we looked.
fn is_nothing(error: &ignore::Error) -> bool {
    match error {
        ignore::Error::WithPath { err, .. } | ignore::Error::WithDepth { err, .. } => is_nothing(err),
        ignore::Error::Loop { .. } => true,
        other => other.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound),
    }
}

fn is_in_repository(folder: &Path) -> bool {
    folder.ancestors().any(|folder| folder.join(".git").exists())
}

/// What git tracks or would add. A link, a submodule or another repository is one path. There is no answer where git
/// is not installed, does not trust the repository's owner, or ignores the whole folder.
fn known_to_git(folder: &Path) -> Option<HashSet<PathBuf>> {
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let listed = git.current_dir(folder).stdin(Stdio::null()).output().ok().filter(|done| done.status.success())?;
    let paths = listed.stdout.split(|byte| *byte == 0).filter(|path| !path.is_empty());
    let paths: HashSet<_> =
        paths.map(|path| folder.join(OsStr::from_bytes(path))).filter(|path| path != folder).collect();
    (!paths.is_empty()).then_some(paths)
}

fn add(folder: &Path, asks_git: bool, files: &mut Files) -> Result<()> {
    let known = (asks_git && is_in_repository(folder)).then(|| known_to_git(folder)).flatten();
    let on_the_way: Option<HashSet<PathBuf>> =
        known.as_ref().map(|known| known.iter().flat_map(|path| path.ancestors()).map(PathBuf::from).collect());
    let mut walk = WalkBuilder::new(folder);
    // In a repository the rules stop at its top. Outside one, .gitignore files count all the same.
    walk.require_git(is_in_repository(folder)).hidden(false).follow_links(true);
    walk.git_ignore(known.is_none()).git_exclude(known.is_none()).git_global(known.is_none());
    walk.filter_entry(move |entry| {
        is_wanted(entry) && on_the_way.as_ref().is_none_or(|all| all.contains(entry.path()))
    });
    for found in walk.build() {
        let (metadata, found) = match found.and_then(|found| Ok((found.metadata()?, found))) {
            Ok(both) => both,
            // An error that is not the file system's is about a rule, and git too passes over a rule that it can't read.
            Err(error) if is_nothing(&error) || error.io_error().is_none() => continue,
            Err(error) => return Err(Error::new(format!("nothing was synced: {error}")).hint(LEAVE_OUT)),
        };
        if metadata.is_file() {
            files.insert(found.into_path(), metadata);
        } else if metadata.is_dir() && known.as_ref().is_some_and(|known| known.contains(found.path())) {
            add(found.path(), !found.path_is_symlink(), files)?;
        }
        if files.len() > MOST_FILES {
            let message = format!("nothing was synced: {} has over {MOST_FILES} files", folder.display());
            return Err(Error::new(message).hint(LEAVE_OUT));
        }
    }
    Ok(())
}

pub fn files(root: &Path) -> Result<Files> {
    let mut files = Files::new();
    add(root, true, &mut files).map(|()| files)
}
