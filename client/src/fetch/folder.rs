//! The folder that fetched files go to. Nothing is written outside it, whatever names the hosts give.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::{TempDir, TempPath};
use tpukernel_base::{Context, Error, Rank, Result};

use super::{Content, Listed};
use crate::pictures::amount;

const ELSEWHERE: &str = "move it away, or choose another folder with `--to`";

fn sha256_of(path: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    let read = File::open(path).and_then(|mut file| io::copy(&mut file, &mut hasher));
    read.context(format_args!("can't read {}", path.display()))?;
    Ok(hex::encode(hasher.finalize()))
}

/// What is at `path` itself, which may be a link.
fn found_at(path: &Path) -> Result<Option<fs::Metadata>> {
    match fs::symlink_metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some).context(format_args!("can't look at {}", path.display())),
    }
}

/// Where `name` goes. `checked` has the folders that are known not to lead elsewhere.
fn place_of(folder: &Path, name: &str, checked: &mut HashSet<PathBuf>) -> Result<PathBuf> {
    let mut place = folder.to_owned();
    for (depth, part) in Path::new(name).components().enumerate() {
        if !matches!(part, Component::Normal(_)) {
            return Err(Error::new(format!("nothing was fetched: `{name}` would lie outside {}", folder.display())));
        }
        if depth > 0 && checked.insert(place.clone()) && found_at(&place)?.is_some_and(|found| !found.is_dir()) {
            let error =
                Error::new(format!("nothing was fetched: {} is a link or a file, not a folder", place.display()));
            return Err(error.hint(ELSEWHERE));
        }
        place.push(part);
    }
    Ok(place)
}

/// What a fetch would have to do.
#[derive(Default)]
pub struct Survey {
    pub contents: Vec<Content>,
    pub unchanged: usize,
    pub in_the_way: Vec<PathBuf>,
}

impl Survey {
    pub fn of(folder: &Path, files: Vec<(Rank, Listed)>) -> Result<Self> {
        let (mut survey, mut checked, mut known) = (Self::default(), HashSet::new(), HashMap::new());
        for (rank, Listed { source, name, size, sha256, mode }) in files {
            let place = place_of(folder, &name, &mut checked)?;
            let found = found_at(&place)?;
            match &found {
                Some(found) if found.is_dir() => {
                    return Err(
                        Error::new(format!("nothing was fetched: {} is a folder", place.display())).hint(ELSEWHERE)
                    );
                }
                Some(found) if found.is_file() && found.len() == size && sha256_of(&place)? == sha256 => {
                    survey.unchanged += 1;
                    continue;
                }
                Some(_) => survey.in_the_way.push(place.clone()),
                None => {}
            }
            let number = *known.entry((size, sha256.clone())).or_insert(survey.contents.len());
            if number == survey.contents.len() {
                survey.contents.push(Content { size, sha256, sources: BTreeMap::new(), places: Vec::new() });
            }
            survey.contents[number].sources.insert(rank, source);
            survey.contents[number].places.push((place, mode, found.is_some()));
        }
        Ok(survey)
    }
}

/// A private folder within the target, for files that are not whole yet. It goes when this does.
pub struct Staging(TempDir);

impl Staging {
    pub fn new(folder: &Path, needed: u64) -> Result<Self> {
        let mut private = tempfile::Builder::new();
        private.prefix(".fetching-").permissions(Permissions::from_mode(0o700));
        let made = fs::create_dir_all(folder).and_then(|()| private.tempdir_in(folder));
        let staging = made.context(format_args!("can't write in {}", folder.display()))?;
        // Some file systems don't tell, or say that they have no blocks at all.
        let disk = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0);
        match disk.map(|disk| (disk.blocks_available() as u128 * disk.fragment_size() as u128) as u64) {
            Some(free) if free < needed => {
                let (needed, free, folder) = (amount(needed), amount(free), folder.display());
                let error =
                    Error::new(format!("nothing was fetched: the files take {needed}, and {folder} has {free} free"));
                Err(error.hint(
                    "each rank gets a copy of its own, so choose fewer with `--targets`, or another folder with `--to`",
                ))
            }
            _ => Ok(Self(staging)),
        }
    }

    fn file(&self, content: usize) -> PathBuf {
        self.0.path().join(content.to_string())
    }

    pub fn write(&self, content: usize, offset: u64, data: &[u8]) -> Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(self.file(content));
        file.and_then(|file| file.write_all_at(data, offset))
            .context(format_args!("can't write in {}", self.0.path().display()))
    }

    pub fn put_in_place(&self, number: usize, Content { sha256, sources, places, .. }: &Content) -> Result<()> {
        let whole = self.file(number);
        if sha256_of(&whole)? != *sha256 {
            let source = sources.values().next().map_or("", String::as_str);
            return Err(Error::new(format!("{source} changed while it was being fetched")).hint("try again"));
        }
        for (index, (place, mode, may_replace)) in places.iter().enumerate() {
            let put = || -> io::Result<()> {
                let copy = TempPath::try_from_path(self.0.path().join("copy"))?;
                if index + 1 == places.len() {
                    fs::rename(&whole, &copy)?;
                } else {
                    fs::copy(&whole, &copy)?;
                }
                // Its owner can always read it, and nobody else can change it.
                fs::set_permissions(&copy, Permissions::from_mode(mode & 0o755 | 0o600))?;
                place.parent().map_or(Ok(()), fs::create_dir_all)?;
                Ok(if *may_replace { copy.persist(place) } else { copy.persist_noclobber(place) }?)
            };
            put().context(format_args!("can't write {}", place.display()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let place = |name| place_of(folder.path(), name, &mut HashSet::new());
        std::os::unix::fs::symlink("..", folder.path().join("link")).unwrap();
        for name in ["../x", "0/../../x", "/x", "link/x"] {
            assert!(place(name).is_err(), "{name}");
        }
        assert_eq!(place("0/a b/..c").unwrap(), folder.path().join("0/a b/..c"));
    }

    #[test]
    fn what_does_not_fit_is_refused_before_it_travels() {
        let folder = tempfile::tempdir().unwrap();
        assert!(Staging::new(folder.path(), u64::MAX).is_err_and(|error| error.message.contains("free")));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
