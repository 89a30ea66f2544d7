//! Joins the worker's Python files for `src/sources.rs`. Bytecode and editors' leftovers stay out of the binary.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn python_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        // Emacs locks `a.py` with a dangling link, `.#a.py`. Any other dangling link must fail the build.
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if path.is_dir() {
            files.extend(python_files(&path)?);
        } else if !is_hidden && path.extension().is_some_and(|extension| extension == "py") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=worker");
    let mut joined = String::new();
    for file in python_files(Path::new("worker"))? {
        joined += &format!("{}\0{}\0", file.strip_prefix("worker")?.display(), fs::read_to_string(&file)?);
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("sources"), joined)?)
}
