//! A host's TPU devices.

/// Whether this is one of a TPU's chips: `/dev/accel0`, or `/dev/vfio/0` unless that is known to be another maker's.
pub fn is_chip(path: &str) -> bool {
    let number = |prefix| path.strip_prefix(prefix).filter(|rest: &&str| rest.parse::<u32>().is_ok());
    let is_googles = |group: &str| {
        let devices =
            std::fs::read_dir(format!("/sys/kernel/iommu_groups/{group}/devices")).into_iter().flatten().flatten();
        let vendors: Vec<String> =
            devices.filter_map(|device| std::fs::read_to_string(device.path().join("vendor")).ok()).collect();
        vendors.is_empty() || vendors.iter().any(|vendor| vendor.trim() == "0x1ae0")
    };
    number("/dev/accel").is_some() || number("/dev/vfio/").is_some_and(is_googles)
}

pub fn has_chips() -> bool {
    let mut devices = ["/dev", "/dev/vfio"].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    devices.any(|device| device.path().to_str().is_some_and(is_chip))
}
