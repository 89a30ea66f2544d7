//! How much memory this host could still take, as far as Linux tells.

use std::path::{Path, PathBuf};

/// A file of our control group, by its names in versions 1 and 2.
pub fn cgroup_file(v1: &str, v2: &str) -> Option<PathBuf> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut places = Vec::new();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (root, file) = match controllers {
            "memory" => (Path::new("/sys/fs/cgroup/memory"), v1),
            "" => (Path::new("/sys/fs/cgroup"), v2),
            _ => continue,
        };
        // A container may see its own group as the root.
        places.extend([root.join(group).join(file), root.join(file)]);
    }
    places.into_iter().find(|place| place.exists())
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The files with our control group's limit and its use. The worker reads them too.
pub fn cgroup_files() -> Option<[PathBuf; 2]> {
    Some([cgroup_file("memory.limit_in_bytes", "memory.max")?, cgroup_file("memory.stat", "memory.stat")?])
}

/// Caches of files count as free.
pub fn available() -> Option<u64> {
    let in_group = || {
        let [limit, stat] = cgroup_files()?.map(|file| std::fs::read_to_string(file).ok());
        let (limit, stat) = (field(&limit?, "")?, stat?);
        let used = field(&stat, "anon ").or(field(&stat, "rss "))? + field(&stat, "shmem ").unwrap_or(0);
        Some(limit.saturating_sub(used))
    };
    let on_machine = field(&std::fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? << 10;
    Some(in_group().map_or(on_machine, |free| free.min(on_machine)))
}
