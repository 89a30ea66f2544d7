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
    let mut joined = Vec::new();
    for file in python_files(Path::new("worker"))? {
        let packed = miniz_oxide::deflate::compress_to_vec_zlib(fs::read_to_string(&file)?.as_bytes(), 6);
        joined.extend(format!("{} {}\n", file.strip_prefix("worker")?.display(), packed.len()).bytes().chain(packed));
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("sources"), joined)?)
}
