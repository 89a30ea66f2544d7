//! The worker's Python, embedded so that a host need not have it.

/// The worker's first code. It imports the rest from [`ALL`].
pub const BOOT: &str = include_str!("../worker/boot.py");

/// For each module a line with its path in `worker/`, such as `shell/__init__.py`, and a length, then that many bytes of
/// its source in zlib's format. A worker keeps this as it is, and unpacks only what it has no bytecode for.
pub static ALL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sources"));

pub fn find(path: &str) -> Option<String> {
    let mut rest = ALL;
    loop {
        let (line, after) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
        let (name, length) = str::from_utf8(line).ok()?.trim_end().rsplit_once(' ')?;
        let packed;
        (packed, rest) = after.split_at_checked(length.parse().ok()?)?;
        if name == path {
            return String::from_utf8(miniz_oxide::inflate::decompress_to_vec_zlib(packed).ok()?).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_module_is_found_by_its_path() {
        assert_eq!(super::find("waiting.py").as_deref(), Some(include_str!("../worker/waiting.py")));
        assert_eq!(super::find("absent.py"), None);
    }
}
