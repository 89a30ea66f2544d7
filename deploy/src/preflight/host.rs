//! The hidden `tpukernel probe`: the part of the preflight that runs on each host.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::{SocketAddr, SocketAddrV4, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::network::{self, Interface};
use clap::{Args, Subcommand};
use serde::{Deserialize, Serialize};
use tpukernel_base::{Context, Rank, Result, text};
use tpukernel_slice::host::JAX_COORDINATOR;

use super::path::{self, Prober};

/// How many of the next hosts' names each host looks up.
const NAMES: usize = 4;
/// DNS remembers a name's absence for 30 s, and the pods may be younger than that.
const DNS_PATIENCE: Duration = Duration::from_secs(35);
const RELAY_PATIENCE: Duration = Duration::from_secs(3);
const FILE_PATIENCE: Duration = Duration::from_secs(15);
/// How long a responder stays when the second round never comes.
const RESPONDER_PATIENCE: Duration = Duration::from_secs(150);

/// Reads versions without importing the packages: JAX would take the chips.
const VERSIONS: &str = "
import json, os, sys
found = {'python': sys.version.split()[0]}
for folder in filter(os.path.isdir, sys.path):
    for entry in sorted(os.listdir(folder)):
        name, _, version = entry.lower().removesuffix('.dist-info').partition('-')
        if entry.endswith('.dist-info') and name in ('jax', 'jaxlib', 'libtpu', 'libtpu_nightly'):
            found.setdefault(name, version)
print(json.dumps(found))
";

#[derive(Debug, Args)]
pub struct ProbeArgs {
    #[command(subcommand)]
    step: Step,
}

#[derive(Debug, Subcommand)]
enum Step {
    /// Print what this host is like, and leave a responder for the others' probes
    Describe(Run),
    /// Answer probes on the socket that is standard input
    Respond(Run),
    /// Probe these peers, and print what got through
    Measure {
        #[command(flatten)]
        run: Run,
        /// The engine from which this host takes pushes
        #[arg(long)]
        relay: Option<SocketAddr>,
        #[arg(value_name = "RANK,ADDRESS:PORT,MTU", value_parser = Peer::parse, required = true)]
        peers: Vec<Peer>,
    },
}

#[derive(Debug, Args)]
struct Run {
    /// In hexadecimal; it tells this run's packets and files from others
    #[arg(value_parser = |text: &str| u64::from_str_radix(text, 16))]
    token: u64,
    #[arg(id = "own_rank")]
    rank: Rank,
}

#[derive(Debug, Clone)]
pub struct Peer {
    pub rank: Rank,
    pub address: SocketAddrV4,
    pub mtu: u32,
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.rank, self.address, self.mtu)
    }
}

impl Peer {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let mut parts = text.split(',');
        let mut read = || {
            Some(Self {
                rank: parts.next()?.parse().ok()?,
                address: parts.next()?.parse().ok()?,
                mtu: parts.next()?.parse().ok()?,
            })
        };
        read().ok_or("write it as RANK,ADDRESS:PORT,MTU")
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Facts {
    pub interface: Interface,
    /// The responder's.
    pub port: u16,
    /// Of `python`, and of JAX's packages that are installed.
    pub versions: Result<BTreeMap<String, String>, String>,
    pub chips: usize,
    /// The peers' names that don't resolve, if the host was given any.
    pub unresolved: Option<Vec<String>>,
    /// Whether a file could be written to the shared folder, if there is one.
    pub written: Option<Result<(), String>>,
    /// With `--tune`, the settings that are not in force.
    pub untuned: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Measured {
    /// The largest packet that reached each peer, if any did.
    pub paths: BTreeMap<Rank, Option<u32>>,
    /// The next host, and whether its file showed in the shared folder.
    pub sees: Option<(Rank, bool)>,
    /// Whether the engine before it, if there is one, took a connection.
    pub reaches_relay: Option<bool>,
}

pub async fn probe(args: ProbeArgs) -> Result<()> {
    let answer = match args.step {
        Step::Describe(run) => serde_json::json!(describe(&run)?),
        Step::Measure { run, relay, peers } => serde_json::json!(measure(&run, relay, &peers)?),
        Step::Respond(run) => {
            let socket = std::io::stdin().as_fd().try_clone_to_owned().map(UdpSocket::from);
            let answered = socket.and_then(|socket| path::respond(&socket, run.token, RESPONDER_PATIENCE));
            let _ = run.marker(run.rank).map(std::fs::remove_file);
            return answered.context("can't answer probes");
        }
    };
    println!("{answer}");
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Run {
    /// The file that a host leaves in the shared folder for another to find.
    fn marker(&self, rank: Rank) -> Option<PathBuf> {
        Some(Path::new(&variable("TPUKERNEL_SHARED_DIR")?).join(format!(".preflight-{:x}-{rank}", self.token)))
    }
}

fn eventually(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > patience {
            return false;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    true
}

fn own_interface() -> Result<Interface> {
    network::interface(variable(JAX_COORDINATOR).is_some_and(|address| address.starts_with("127.")))
}

fn describe(run: &Run) -> Result<Facts> {
    let interface = own_interface()?;
    let untuned = variable("TPUKERNEL_TUNED").map(|accelerator| network::untuned(&accelerator)).transpose()?;
    let (versions, unresolved) = (versions(), unresolved());
    let socket = UdpSocket::bind((interface.address, 0)).context("can't open a UDP port")?;
    let port = socket.local_addr().context("can't open a UDP port")?.port();
    let mut responder = Command::new(tpukernel_base::process::own_binary()?);
    responder.args(["probe", "respond", &format!("{:x}", run.token), &run.rank.to_string()]);
    responder.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    responder.spawn().context("can't start the responder")?;
    let written = run.marker(run.rank).map(|path| std::fs::write(path, "").map_err(|cause| cause.to_string()));
    Ok(Facts { interface, port, versions, chips: chips(), unresolved, written, untuned })
}

fn versions() -> Result<BTreeMap<String, String>, String> {
    let python = variable("TPUKERNEL_PYTHON").unwrap_or("python3".into());
    let output = Command::new(&python).args(["-c", VERSIONS]).current_dir("/").output();
    let output = output.map_err(|cause| format!("can't run {python}: {cause}"))?;
    serde_json::from_str(text::last_lines(&String::from_utf8_lossy(&output.stdout), 1))
        .map_err(|_| format!("{python} fails: {}", text::last_lines(&String::from_utf8_lossy(&output.stderr), 1)))
}

/// Older chips are `/dev/accelN`, and newer ones `/dev/vfio/N`.
fn chips() -> usize {
    let count = |folder: &str, prefix: &str| {
        let names = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names
            .filter(|name| name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()).is_some())
            .count()
    };
    count("/dev", "accel") + count("/dev/vfio", "")
}

fn unresolved() -> Option<Vec<String>> {
    let list = variable("TPU_WORKER_HOSTNAMES")?;
    let all: Vec<&str> = list.split(',').collect();
    let own = variable("TPU_WORKER_ID").and_then(|id| id.parse::<usize>().ok()).unwrap_or(0) % all.len();
    let mut names: Vec<String> = all.iter().cycle().skip(own + 1).take(NAMES).map(|name| (*name).into()).collect();
    names.push(variable("MEGASCALE_COORDINATOR_ADDRESS").unwrap_or(all[0].into()));
    names.sort();
    names.dedup();
    eventually(DNS_PATIENCE, || {
        names.retain(|name| (name.split(':').next().unwrap_or(name), 0).to_socket_addrs().is_err());
        names.is_empty()
    });
    Some(names)
}

fn measure(run: &Run, relay: Option<SocketAddr>, peers: &[Peer]) -> Result<Measured> {
    let own = own_interface()?.mtu;
    // The file goes when its responder does, so it is looked for before any goodbye.
    let sees = peers.first().and_then(|next| {
        let marker = run.marker(next.rank)?;
        Some((next.rank, eventually(FILE_PATIENCE, || marker.exists())))
    });
    // Peers that never answer are waited for together. Large probes go one at a time, so that no queue overflows.
    let turn = Mutex::new(());
    let one = |peer: &Peer| {
        let Ok(mut prober) = Prober::new(peer.address, run.token) else { return Ok((peer.rank, None)) };
        network::forbid_fragments(&prober.socket)?;
        let size = prober.is_answered().then(|| {
            let _turn = turn.lock();
            prober.measure(own.min(peer.mtu))
        });
        prober.say_goodbye(peers.len() as u32);
        Ok((peer.rank, size.flatten()))
    };
    let paths = std::thread::scope(|scope| {
        let threads: Vec<_> = peers.iter().map(|peer| scope.spawn(move || one(peer))).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect::<Result<_>>()
    })?;
    let reaches_relay = relay.map(|relay| TcpStream::connect_timeout(&relay, RELAY_PATIENCE).is_ok());
    Ok(Measured { paths, sees, reaches_relay })
}
