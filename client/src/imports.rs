//! The modules beside a script that it imports, and those that they import.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use tpukernel_base::Result;

use crate::listing;

/// The top-level names in a source's `import` statements. One in a string costs only a file too many.
fn imported(source: &str) -> BTreeSet<&str> {
    fn top(path: &str) -> Option<&str> {
        path.trim_start().split(|c: char| !(c.is_alphanumeric() || c == '_')).next().filter(|name| !name.is_empty())
    }
    let mut names = BTreeSet::new();
    for statement in source.lines().flat_map(|line| line.split('#').next()).flat_map(|line| line.split([';', ':'])) {
        match statement.trim_start().split_once(char::is_whitespace) {
            Some(("import", paths)) => names.extend(paths.split(',').filter_map(top)),
            Some(("from", path)) => names.extend(top(path)),
            _ => {}
        }
    }
    names
}

/// A package goes whole. Of a folder without `__init__.py`, which may be data of the same name, only the code goes.
fn files_of(folder: &Path, name: &str) -> Result<Vec<(PathBuf, Metadata)>> {
    let (package, module) = (folder.join(name), folder.join(format!("{name}.py")));
    if package.join("__init__.py").is_file() {
        return Ok(listing::files(&package)?.into_iter().collect());
    }
    if let Some(metadata) = module.metadata().ok().filter(Metadata::is_file) {
        return Ok(vec![(module, metadata)]);
    }
    let files = package.is_dir().then(|| listing::files(&package).ok()).flatten();
    Ok(files.into_iter().flatten().filter(|(file, _)| is_code(file)).collect())
}

fn is_code(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "py")
}

pub fn beside(folder: &Path, script: &str) -> Result<listing::Files> {
    let (mut files, mut seen, mut sources) = (listing::Files::new(), BTreeSet::new(), vec![script.to_owned()]);
    while let Some(source) = sources.pop() {
        for name in imported(&source).into_iter().filter(|name| seen.insert(name.to_string())) {
            let found = files_of(folder, name)?;
            let code = found.iter().filter(|(file, _)| is_code(file)).filter_map(|(file, _)| std::fs::read(file).ok());
            sources.extend(code.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
            files.extend(found);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_import_is_found() {
        let source = "import a.b as c, d\r\nfrom e.f import g\n  from . import h\nif x: import i; import\tj # import k";
        assert_eq!(Vec::from_iter(imported(source)), ["a", "d", "e", "i", "j"]);
    }
}
