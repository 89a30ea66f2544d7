//! The controller's I/O: sockets, the clock and its files. Once it serves, only other threads touch a disk.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tpukernel_base::process::{self, Process};
use tpukernel_base::{Context, Error, Result, files, logging, random_hex};
use tpukernel_wire::protocol::{Channel, WRONG_KEY};
use tpukernel_wire::zmtp::{self, Admission, Event, Peer, PeerId};
use tpukernel_wire::{Frames, Key, Session, noise};

use crate::care;
use crate::controller::{Controller, Input, Settings};
use crate::io::{Errand, Io};
use crate::journal::{Job, Threads, Writer};
use crate::ports::Port;

/// File descriptors that connections may not take.
const SPARE_FILES: u64 = 48;
const MOST_CONNECTIONS: u64 = 1 << 16;
const BATCH: usize = 256;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const IDENTITY_FORMAT: u32 = 2;

pub struct Config {
    pub settings: Settings,
    pub ip: IpAddr,
    /// All but encrypted connections must come through loopback.
    pub is_plain_local: bool,
    /// Where others find the controller when it listens on every interface.
    pub location: String,
    /// In the order of [`Port::ALL`]. 0 takes the port that it had before, else any.
    pub ports: [u16; 14],
    /// With none, the key that it had before, else a new one.
    pub key: Option<String>,
    /// The key stays out of `state`, which may be on a network's disk.
    pub has_key_file: bool,
    pub client_file: PathBuf,
    pub engine_file: PathBuf,
    /// The two files stay when the controller stops.
    pub keeps_files: bool,
    /// The SSH servers through which ipyparallel's clients and engines are to tunnel.
    pub client_ssh: String,
    pub engine_ssh: String,
    /// Holds the key, the ports and the cell log. With no folder, nothing outlives the process.
    pub state: Option<PathBuf>,
    pub log_size: u64,
    pub init: Option<PathBuf>,
}

/// What places the slice's processes, and whatever else is outside.
pub struct Platform {
    /// Why hosts go away, and how errands have ended.
    pub inputs: UnboundedReceiver<Input>,
    /// All but `Store`.
    pub errands: UnboundedSender<Errand>,
}

/// What must stay the same when the controller starts again, so that engines and clients find it.
struct Identity {
    key: String,
    ports: [u16; 14],
}

/// `controller.json`. In format 1 it always has the key.
#[derive(Serialize, Deserialize)]
struct StoredIdentity {
    format: u32,
    key: Option<String>,
    ports: [u16; 14],
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // Every host of a large slice dials at once.
    socket.listen(8192)
}

/// Where a port listens.
fn ip_of(config: &Config, port: Port) -> IpAddr {
    if config.is_plain_local && port != Port::Registration { LOOPBACK } else { config.ip }
}

/// In the order of [`Port::ALL`]. The registration port may come again at the end, on loopback.
fn bind(config: &Config, previous: [u16; 14]) -> Result<Vec<(Port, TcpListener)>> {
    let has_second = config.is_plain_local && !config.ip.is_unspecified() && config.ip != LOOPBACK;
    let mut second = None;
    let mut at = |port, number| {
        let listener = listen(SocketAddr::new(ip_of(config, port), number))?;
        if has_second && port == Port::Registration {
            second = Some((port, listen(SocketAddr::new(LOOPBACK, listener.local_addr()?.port()))?));
        }
        std::io::Result::Ok((port, listener))
    };
    let mut listeners = Vec::new();
    for ((port, asked), previous) in Port::ALL.into_iter().zip(config.ports).zip(previous) {
        let bound = if asked == 0 {
            at(port, previous).or_else(|_| at(port, 0)).or_else(|_| at(port, 0))
        } else {
            at(port, asked)
        };
        let bound =
            bound.context(format_args!("can't listen on {}:{asked} for `{}`", ip_of(config, port), port.name()));
        listeners.push(
            bound.map_err(|error| {
                error.hint("is another controller running, and is that an address of this machine?")
            })?,
        );
    }
    Ok(listeners.into_iter().chain(second).collect())
}

fn connection_file(config: &Config, identity: &Identity, for_engines: bool) -> String {
    let ip = if config.is_plain_local && !for_engines { LOOPBACK } else { config.ip };
    let interface = if ip.is_ipv6() { format!("tcp://[{ip}]") } else { format!("tcp://{ip}") };
    let ssh = if for_engines { &config.engine_ssh } else { &config.client_ssh };
    let mut file = json!({
        "interface": interface, "location": config.location, "ssh": ssh, "key": identity.key,
        "signature_scheme": "hmac-sha256", "pack": "json", "unpack": "json", "curve_serverkey": null,
        "encryption": noise::PROTOCOL,
    });
    for (port, number) in Port::ALL.into_iter().zip(identity.ports) {
        if if for_engines { port.is_for_engines() } else { port.is_for_clients() } {
            file[port.name()] =
                if port == Port::Engine(Channel::Broadcast) { json!([number]) } else { Value::from(number) };
        }
    }
    if !for_engines {
        file["task_scheme"] = "leastload".into();
    }
    format!("{file:#}\n")
}

/// Starts the thread that reads the `--init` file whenever it is asked to.
fn start_init_reader(path: Option<PathBuf>, inputs: UnboundedSender<Input>) -> Result<std::sync::mpsc::Sender<()>> {
    let (ask, asked) = std::sync::mpsc::channel();
    let read = move || {
        let Some(path) = &path else { return Ok(None) };
        let bytes = files::read_if_present(path)?;
        bytes.map(String::from_utf8).transpose().context(format_args!("can't read {}", path.display()))
    };
    let work = move || asked.iter().for_each(|()| _ = inputs.send(Input::InitFile(read())));
    std::thread::Builder::new().name("init reader".into()).spawn(work).context("can't start a thread")?;
    Ok(ask)
}

/// Starts the thread that writes `care.json`, and then passes on what has waited for that.
fn start_care_writer(path: PathBuf, platform: UnboundedSender<Errand>) -> Result<std::sync::mpsc::Sender<Errand>> {
    let (ask, asked) = std::sync::mpsc::channel();
    let carry_out = move |errand| match errand {
        Errand::Store(text) => files::write_private(&path, text).unwrap_or_else(|error| log::warn!("{error}")),
        other => drop(platform.send(other)),
    };
    let work = move || asked.iter().for_each(carry_out);
    std::thread::Builder::new().name("care writer".into()).spawn(work).context("can't start a thread")?;
    Ok(ask)
}

struct Outside {
    peers: HashMap<PeerId, Peer>,
    /// For the log's threads, at the end of the step.
    log_jobs: Vec<Job>,
    init_reader: std::sync::mpsc::Sender<()>,
    care_writer: std::sync::mpsc::Sender<Errand>,
    platform: UnboundedSender<Errand>,
    pid_namespace: Option<String>,
}

impl Io for Outside {
    fn send(&mut self, peer: PeerId, frames: Frames) {
        if let Some(peer) = self.peers.get(&peer) {
            peer.send(frames);
        }
    }

    fn close(&mut self, peer: PeerId) {
        if let Some(peer) = self.peers.get(&peer) {
            peer.close();
        }
    }

    fn backlog(&self, peer: PeerId) -> usize {
        self.peers.get(&peer).map_or(0, Peer::queued)
    }

    fn start_log_job(&mut self, job: Job) {
        self.log_jobs.push(job);
    }

    fn start_reading_init_file(&mut self) {
        // That thread lives for as long as this sender does.
        _ = self.init_reader.send(());
    }

    fn start_errand(&mut self, errand: Errand) {
        match errand {
            Errand::Notify { .. } => drop(self.platform.send(errand)),
            _ => drop(self.care_writer.send(errand)),
        }
    }

    fn unix_time(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
    }

    fn has_ended(&self, process: &Process, pid_namespace: &str) -> bool {
        self.pid_namespace.as_deref() == Some(pid_namespace) && !process.is_alive()
    }
}

impl Outside {
    fn input(&mut self, port: Port, event: Event) -> Input {
        match event {
            Event::Connected(peer) => {
                let input = Input::Connected { port, peer: peer.id, identity: peer.identity.clone() };
                self.peers.insert(peer.id, peer);
                input
            }
            Event::Message(peer, message) => Input::Message { port, peer, message },
            Event::Raw(peer, frames) => Input::Raw { port, peer, frames },
            Event::Closed(peer) => {
                self.peers.remove(&peer);
                Input::Closed { port, peer }
            }
        }
    }
}

/// Runs the controller until it is told to stop.
pub async fn serve(config: Config, platform: Platform) -> Result<()> {
    // Its own log may be on the same disk as the cell log.
    logging::write_in_background();
    let served = start_and_serve(config, platform).await;
    log::logger().flush();
    served
}

async fn start_and_serve(config: Config, mut platform: Platform) -> Result<()> {
    let scratch =
        config.state.is_none().then(tempfile::tempdir).transpose().context("can't make a temporary folder")?;
    let state = config.state.as_deref().or(scratch.as_ref().map(|scratch| scratch.path())).unwrap_or(Path::new("."));
    files::create_private_dir(state)?;
    let identity_file = state.join("controller.json");
    let previous =
        files::read_versioned::<StoredIdentity>(&identity_file, IDENTITY_FORMAT, "remove it, and a new key is made")?;
    let listeners = bind(&config, previous.as_ref().map_or([0; 14], |previous| previous.ports))?;
    let key = config.key.clone().or(previous.and_then(|previous| previous.key)).unwrap_or_else(|| random_hex(32));
    let ports = std::array::from_fn(|at| listeners[at].1.local_addr().map_or(0, |address| address.port()));
    let stored = StoredIdentity { format: IDENTITY_FORMAT, key: (!config.has_key_file).then(|| key.clone()), ports };
    write_if_changed(&identity_file, &format!("{:#}\n", json!(stored)))?;
    let identity = Identity { key, ports };

    let key = Key::new(&identity.key);
    let (from_disk, mut disk) = mpsc::unbounded_channel();
    let mut outside = Outside {
        peers: HashMap::new(),
        log_jobs: Vec::new(),
        init_reader: start_init_reader(config.init.clone(), from_disk.clone())?,
        care_writer: start_care_writer(state.join(care::FILE), platform.errands.clone())?,
        platform: platform.errands,
        pid_namespace: process::pid_namespace(),
    };
    let mut writer = Writer::open(&state.join("cells"), config.log_size)?;
    let mut controller =
        Controller::new(config.settings.clone(), key.clone(), &mut writer, Instant::now(), &mut outside);
    controller.handle(Input::Care(care::Stored::read(state)?.into()), Instant::now(), &mut outside);
    let log = Threads::start(writer, move |done| _ = from_disk.send(Input::Log(done)))?;

    let connections = process::raise_file_limit().saturating_sub(SPARE_FILES).min(MOST_CONNECTIONS);
    if config.settings.hosts.is_some_and(|hosts| u64::from(hosts) + 16 > connections) {
        return Err(Error::new(format!(
            "the limit on open files leaves room for only {connections} connections, and each host needs one"
        ))
        .hint("raise it with `ulimit -Hn`"));
    }
    let admission = Admission::new(connections as usize);
    let (sender, mut events) = mpsc::channel(BATCH);
    for (port, listener) in listeners {
        let mut options = port.options(&key);
        if port == Port::Registration {
            (options.encrypts, options.is_plain_local) = (true, config.is_plain_local);
            options.wrong_key_notice =
                Some(Session::new(Key::new("")).message(WRONG_KEY, None, &json!({})).into_frames());
        }
        tokio::spawn(zmtp::serve(listener, options, admission.clone(), port, sender.clone()));
    }
    let on = |kind| signal(kind).context("can't handle signals");
    let (mut terminate, mut interrupt) = (on(SignalKind::terminate())?, on(SignalKind::interrupt())?);
    write_if_changed(&config.engine_file, &connection_file(&config, &identity, true))?;
    write_if_changed(&config.client_file, &connection_file(&config, &identity, false))?;
    log::info!("listening on {}:{}; clients connect with {}", config.ip, ports[0], config.client_file.display());

    let mut batch = Vec::with_capacity(BATCH);
    let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
    while !controller.should_exit(Instant::now()) {
        tokio::select! {
            _ = events.recv_many(&mut batch, BATCH) => {}
            Some(input) = platform.inputs.recv() => controller.handle(input, Instant::now(), &mut outside),
            Some(input) = disk.recv() => controller.handle(input, Instant::now(), &mut outside),
            () = &mut timer => {}
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        let now = Instant::now();
        for (port, event) in batch.drain(..) {
            let input = outside.input(port, event);
            controller.handle(input, now, &mut outside);
        }
        controller.finish(now, &mut outside);
        outside.log_jobs.drain(..).for_each(|job| log.submit(job));
        if timer.is_elapsed() || timer.deadline() > controller.deadline().into() {
            timer.as_mut().reset(controller.deadline().into());
        }
    }
    if !config.keeps_files
        && let Err(error) = remove_connection_files(&config, &identity)
    {
        log::warn!("{error}");
    }
    Ok(())
}

fn remove_connection_files(config: &Config, identity: &Identity) -> Result<()> {
    for (file, for_engines) in [(&config.client_file, false), (&config.engine_file, true)] {
        // A newer controller may have put its own there.
        if files::read_if_present(file)? == Some(connection_file(config, identity, for_engines).into_bytes()) {
            std::fs::remove_file(file).context(format_args!("can't remove {}", file.display()))?;
        }
    }
    Ok(())
}

/// A controller that starts again on a full disk finds its files as it needs them.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == text.as_bytes()) { Ok(()) } else { files::write_private(path, text) }
}
