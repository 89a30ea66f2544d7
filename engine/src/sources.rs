//! The worker's Python, embedded so that a host need not have it.

/// The worker's first code. It imports the rest from [`ALL`].
pub const BOOT: &str = include_str!("../worker/boot.py");

/// Each module's path in `worker/`, such as `shell/__init__.py`, and its source, both ended by a NUL. A worker gets
/// this as it is, since encoding and parsing it would cost each start time and memory.
pub static ALL: &str = include_str!(concat!(env!("OUT_DIR"), "/sources"));

pub fn find(path: &str) -> Option<&'static str> {
    let mut parts = ALL.split('\0');
    std::iter::from_fn(|| parts.next().zip(parts.next())).find_map(|(name, source)| (name == path).then_some(source))
}
