//! The one address that the controller listens on, and the ports of JAX's coordinator and PyTorch's store there.

use std::net::IpAddr;

use sha2::{Digest, Sha256};

/// Whether the internet can't reach it. Carrier-grade NAT's range is what Tailscale and many VPCs use.
pub fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_private() || ip.is_loopback() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
    }
}

/// The private address of the first host that the others most likely reach. Each list starts with the address that
/// SSH arrived at.
pub fn pick_private(first: &[IpAddr], others: &[&[IpAddr]]) -> Option<IpAddr> {
    let is_candidate = |ip: &IpAddr| is_private(*ip) && !ip.is_loopback();
    if let Some(arrival) = first.first().copied().filter(|ip| ip.is_ipv4() && is_candidate(ip)) {
        return Some(arrival);
    }
    // Such as Docker's bridge, which has one address on every host. A host with all the same ones is this machine.
    let is_repeated = |ip: &IpAddr| others.iter().any(|other| *other != first && other.contains(ip));
    let nearness = |ip: IpAddr| {
        let nearest = |other: &&[IpAddr]| other.iter().map(|theirs| common_bits(ip, *theirs)).max();
        others.iter().map(nearest).min()
    };
    let candidates = first.iter().copied().filter(|ip| is_candidate(ip) && !is_repeated(ip));
    // Of equals, `max_by_key` takes the last.
    candidates.rev().max_by_key(|ip| (ip.is_ipv4(), nearness(*ip)))
}

/// Of a host's private addresses, the one that is most likely on the controller's network.
pub fn nearest(addresses: &[IpAddr], controller: IpAddr) -> Option<IpAddr> {
    addresses
        .iter()
        .copied()
        .filter(|ip| is_private(*ip) && !ip.is_loopback())
        .max_by_key(|ip| common_bits(*ip, controller))
}

fn common_bits(a: IpAddr, b: IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}

/// The same at each start, and below the ports that the kernel hands out. Commands use the next one.
pub fn jax_port(slice: &str, base_port: Option<u16>) -> u16 {
    let digest = Sha256::digest(slice);
    base_port.map_or(20_000 + u16::from_le_bytes([digest[0], digest[1]]) % 5_000 * 2, |base| base.saturating_add(14))
}

pub fn master_port(slice: &str, base_port: Option<u16>) -> u16 {
    base_port.map_or_else(|| tpukernel_slice::host::master_port(jax_port(slice, None)), |base| base.saturating_add(16))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_private_and_near_the_other_hosts() {
        let parse = |list: &str| Vec::from_iter(list.split(' ').map(|ip| ip.parse::<IpAddr>().unwrap()));
        for (first, other, expected) in [
            ("192.168.1.2 10.0.0.2", "10.0.0.3", Some("192.168.1.2")),
            ("203.0.113.2 172.17.0.1 192.168.122.1 10.0.0.2", "203.0.113.3 172.17.0.1 10.0.0.3", Some("10.0.0.2")),
            ("203.0.113.2 172.17.0.1", "203.0.113.3 172.17.0.1", None),
            ("2001:db8::2 fd00::2", "2001:db8::3 fd00::3", Some("fd00::2")),
            ("127.0.0.1 fd00::2 100.64.0.2", "127.0.0.1 fd00::3 100.64.0.3", Some("100.64.0.2")),
            ("127.0.0.1 10.0.0.2", "127.0.0.1 10.0.0.2", Some("10.0.0.2")),
            ("127.0.0.1 2001:db8::2", "127.0.0.1", None),
        ] {
            let picked = pick_private(&parse(first), &[&parse(other)]).map(|ip| ip.to_string());
            assert_eq!(picked.as_deref(), expected, "{first}");
        }
    }
}
