//! A host's environment: the variables that say who it is.

use tpukernel_base::text::count;
use tpukernel_base::{Error, Rank, Result};

pub const RANK: &str = "TPUKERNEL_RANK";
pub const HOSTS: &str = "TPUKERNEL_HOSTS";
/// Where `%pxsave` writes by default. It outlives the slice.
pub const SAVES: &str = "TPUKERNEL_SAVES";
/// A folder that all hosts share, for what a replaced one needs. It goes with the slice.
pub const LASTING: &str = "TPUKERNEL_LASTING";

/// `HOST:PORT` of rank 0, set where JAX can't find its cluster by itself. The worker then tells JAX.
pub const JAX_COORDINATOR: &str = "TPUKERNEL_JAX_COORDINATOR";

/// Rank 0's address, and the port at which PyTorch's hosts meet there. Commands use the next one. PyTorch's own
/// `MASTER_ADDR` stays unset, since it would mislead `xla://`.
pub const MASTER_ADDR: &str = "TPUKERNEL_MASTER_ADDR";
pub const MASTER_PORT: &str = "TPUKERNEL_MASTER_PORT";

const WORKER_ID: &str = "TPU_WORKER_ID";
const WORKER_HOSTNAMES: &str = "TPU_WORKER_HOSTNAMES";
const SLICE_ID: &str = "MEGASCALE_SLICE_ID";
const SLICES: &str = "MEGASCALE_NUM_SLICES";

/// The rank that the environment gives this host: `TPUKERNEL_RANK`, else `TPU_WORKER_ID`, counted on across the
/// slices of a multislice job.
pub fn rank_from(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Rank>> {
    let parse = |name: &str, value: String| {
        value.trim().parse::<Rank>().map_err(|_| {
            Error::usage(format!("{name}={value} is not a rank")).hint("set it to a whole number from 0, or unset it")
        })
    };
    // A TPU VM exports some of these with no value.
    let given = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
    let number = |name: &str| given(name).map(|value| parse(name, value)).transpose();
    if let Some(rank) = number(RANK)? {
        return Ok(Some(rank));
    }
    // An empty one is a lookup that failed, and the order of arrival would give this host another's place.
    let Some(worker) = variable(WORKER_ID).map(|value| parse(WORKER_ID, value)).transpose()? else { return Ok(None) };
    let (slice, slices) = (number(SLICE_ID)?.unwrap_or(0), number(SLICES)?);
    let named = given(WORKER_HOSTNAMES).map(|names| names.split(',').filter(|name| !name.trim().is_empty()).count());
    let shared_out = number(HOSTS)?.and_then(|hosts| hosts.checked_div(slices.or((slice == 0).then_some(1))?));
    let (hosts_per_slice, source) = match (named, shared_out) {
        (Some(hosts), _) => (hosts as u32, WORKER_HOSTNAMES),
        (None, Some(hosts)) => (hosts, HOSTS),
        (None, None) if slice == 0 => return Ok(Some(worker)),
        (None, None) => {
            return Err(Error::usage(format!(
                "{SLICE_ID}={slice} gives no rank without the number of hosts in a slice"
            ))
            .hint(format!("set {WORKER_HOSTNAMES}, or {HOSTS} and {SLICES}, or give each host its {RANK}")));
        }
    };
    if worker >= hosts_per_slice {
        let hosts = count(hosts_per_slice as usize, "host");
        return Err(Error::usage(format!("{WORKER_ID}={worker} is out of range: by {source}, a slice has {hosts}"))
            .hint(format!("it counts from 0 in each slice; {RANK} overrides it")));
    }
    Ok(Some(slice.saturating_mul(hosts_per_slice).saturating_add(worker)))
}

/// The port for PyTorch that goes with one that was picked for JAX, from 20,000 up.
pub fn master_port(jax_port: u16) -> u16 {
    jax_port.saturating_sub(10_000)
}

/// What makes a process on this machine stand in for a TPU host, with CPU devices for its chips.
pub fn local_environment(rank: Rank, hosts: u32, devices: u32, jax_port: u16) -> Vec<(&'static str, String)> {
    let coordinator = format!("127.0.0.1:{jax_port}");
    vec![
        (RANK, rank.to_string()),
        (HOSTS, hosts.to_string()),
        ("JAX_PLATFORMS", "cpu".into()),
        ("JAX_NUM_CPU_DEVICES", devices.to_string()),
        ("JAX_COORDINATOR_BIND_ADDRESS", coordinator.clone()),
        (JAX_COORDINATOR, coordinator),
        (MASTER_ADDR, "127.0.0.1".into()),
        (MASTER_PORT, master_port(jax_port).to_string()),
        ("TPU_SKIP_MDS_QUERY", "1".into()),
    ]
}

/// Whether a variable says which host this is, so that one value for all hosts would be wrong.
pub fn names_the_host(variable: &str) -> bool {
    [RANK, HOSTS, WORKER_ID, WORKER_HOSTNAMES, "CLOUD_TPU_TASK_ID", SLICE_ID].contains(&variable)
}

/// Reads one `--env NAME=VALUE`.
pub fn parse_env(text: &str) -> Result<(String, String)> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    match text.split_once('=') {
        Some((name, _)) if names_the_host(name) => {
            Err(Error::usage(format!("{name} tells each host who it is, so it can't be set for all of them")))
        }
        Some((name, value)) if is_name(name) => Ok((name.into(), value.into())),
        _ => Err(Error::usage("write it as NAME=VALUE, with only letters, digits and _ in the name")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(variables: &[(&str, &str)]) -> Result<Option<Rank>> {
        rank_from(|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned()))
    }

    #[test]
    fn the_rank_comes_from_the_environment() {
        assert_eq!(rank(&[]), Ok(None));
        assert_eq!(rank(&[("TPU_WORKER_ID", "3")]), Ok(Some(3)));
        assert_eq!(rank(&[(RANK, "5"), ("TPU_WORKER_ID", "3")]), Ok(Some(5)));
        assert_eq!(
            rank(&[("TPU_WORKER_ID", "1"), ("TPU_WORKER_HOSTNAMES", "a,b"), ("MEGASCALE_SLICE_ID", "2")]),
            Ok(Some(5))
        );
        assert!(rank(&[(RANK, "-1")]).unwrap_err().message.contains("TPUKERNEL_RANK=-1"));
    }

    #[test]
    fn a_worker_id_that_gives_no_place_of_its_own_is_refused_by_name() {
        let refusal = |variables| rank(variables).unwrap_err().message;
        assert!(refusal(&[(WORKER_ID, "")]).contains("TPU_WORKER_ID= "));
        assert!(refusal(&[(WORKER_ID, "2"), (WORKER_HOSTNAMES, "a,b,")]).contains("TPU_WORKER_ID=2 is out of range"));
        assert!(refusal(&[(WORKER_ID, "4"), (HOSTS, "4")]).contains("TPU_WORKER_ID=4 is out of range"));
        assert!(refusal(&[(WORKER_ID, "0"), (SLICE_ID, "1"), (HOSTS, "8")]).contains("MEGASCALE_SLICE_ID=1"));
        assert_eq!(rank(&[(WORKER_ID, "1"), (SLICE_ID, "1"), (HOSTS, "8"), (SLICES, "2")]), Ok(Some(5)));
        assert_eq!(rank(&[(WORKER_ID, "1"), (SLICE_ID, ""), (SLICES, "")]), Ok(Some(1)));
    }
}
