//! Before a cell with `%pip install PATH`, sends that file or project to the hosts that have nothing at that path.
//!
//! `engine/worker/transfer/pip_files.py` keeps them, and points the command at them.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use tpukernel_base::text::size;
use tpukernel_base::{Context, Error, Result};
use tpukernel_wire::protocol::{Json, Task};
use tpukernel_wire::{Frames, to_json};

use crate::buffers::Buffers;
use crate::folder::{Folder, MOST_BYTES};
use crate::follow;
use crate::front_end::Outcome;
use crate::invocation::Invocation;

const ARCHIVES: [&str; 4] = [".whl", ".tar.gz", ".tgz", ".zip"];
const LISTS: [&str; 4] = ["-r", "--requirement", "-c", "--constraint"];

/// The words of the cell's install commands that pip takes for paths, without their extras.
fn paths(code: &str) -> BTreeSet<String> {
    let command = |line: &str| line.trim_start().strip_prefix(['%', '!'])?.strip_prefix("pip ").and_then(shlex::split);
    let mut paths = BTreeSet::new();
    for words in code.lines().filter_map(command).filter(|words| words.iter().any(|word| word == "install")) {
        for (before, word) in words.iter().zip(&words[1..]) {
            let path = word.strip_suffix(']').and_then(|word| word.rsplit_once('[')).map_or(&**word, |split| split.0);
            let is_path = path.starts_with('.') || path.contains('/') || ARCHIVES.iter().any(|end| path.ends_with(end));
            if (is_path || LISTS.contains(&&**before)) && !path.starts_with('-') && !path.contains("://") {
                paths.insert(path.to_owned());
            }
        }
    }
    paths
}

fn is_installable(path: &Path) -> bool {
    path.is_file() || ["pyproject.toml", "setup.py"].iter().any(|name| path.join(name).is_file())
}

/// A manifest, as of a sync, and then the files. A single file has no `name` of a folder.
fn contents(path: &Path) -> Result<Frames> {
    if path.is_dir() {
        return Folder::scan(path)?.whole();
    }
    let attempt = || format!("can't read {}", path.display());
    if path.metadata().context(attempt())?.len() > MOST_BYTES {
        return Err(Error::new(format!("{} is over {}, too large to send", path.display(), size(MOST_BYTES)))
            .hint("put it where the hosts can read it"));
    }
    let file = json!({"path": path.file_name().unwrap_or_default().to_string_lossy(), "executable": false});
    Ok(vec![to_json(&json!({"name": null, "files": [file]})), std::fs::read(path).context(attempt())?.into()])
}

pub async fn send(invocation: &Invocation, code: &str, targets: Option<String>) -> Outcome<()> {
    let mut typed: Vec<_> = paths(code).into_iter().map(|typed| (invocation.path(&typed), typed)).collect();
    if !typed.is_empty() {
        let look = move || Ok(typed.into_iter().filter(|(path, _)| is_installable(path)).collect());
        typed = invocation.blocking("Looking for the files to install", look).await?;
    }
    for (path, typed) in typed {
        let call = |name: &str| Task::Call { name: name.into(), arguments: Json::of(&json!({"typed": typed})) };
        let asked = follow::call(invocation, call("pip_files.lacks"), Buffers::default(), targets.clone()).await?;
        asked.check_answered()?;
        if let Some(lacking) = asked.ending.values.iter().find(|answer| answer.value.parse() == Some(true)) {
            let buffers =
                Buffers::of_call(invocation.blocking(&format!("Reading {typed}"), move || contents(&path)).await?);
            follow::call(invocation, call("pip_files.receive"), buffers, Some(lacking.ranks.to_string())).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_install_commands_paths_count() {
        let code = "%pip install -q jax a.whl 'my dir/x[tpu]' -e . -r needs.txt https://x/y.whl\n\
                    print('b.whl')\n!pip download c.whl\n  !pip install ~/d";
        assert!(super::paths(code).iter().eq([".", "a.whl", "my dir/x", "needs.txt", "~/d"]));
    }
}
