//! `tpukernel controller`.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use tpukernel_base::{Context, Result, process};
use tpukernel_controller::{Config, Limits, Platform, Port, Settings, journal};
use tpukernel_wire::ConnectionFile;
use tpukernel_wire::protocol::Channel;

use super::options::{Flag, Given, Options, Program, Setting};
use super::profile::{self, Profile};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Debug)]
struct IpController;

impl Program for IpController {
    const NAME: &str = "ipcontroller";
    #[rustfmt::skip]
    const FLAGS: &[Flag] = &[
        ("ip", "App.ip", "IP", "The address to listen on, or * for all [default: 127.0.0.1]"),
        ("location", "App.location", "HOST", "Where others find the controller when it listens on every address [default: this machine's name]"),
        ("port", "App.regport", "PORT", "The registration port, the only one that tpukernel's engines and clients use [default: any]"),
        ("ports", "App.ports", "PORTS", "Take the 14 ports from these, such as 10101-10114 [default: any]"),
        ("reuse", "App.reuse_files", "=True", "Keep the connection files, and use their key and ports again"),
        ("ping", "HeartMonitor.period", "MS", "Between pings to ipyparallel's engines [default: 3000]"),
        ("hwm", "TaskScheduler.hwm", "N", "The load-balanced tasks that an engine may have at once, or 0 for any number [default: 1]"),
        ("nodb", "App.db_class", "=NoDB", "Keep no history of ipyparallel's requests"),
        ("ssh", "App.ssh_server", "SERVER", "Tell ipyparallel's clients to tunnel through this SSH server"),
        ("enginessh", "App.engine_ssh_server", "SERVER", ""),
        ("restore", "App.restore_engines", "=True", ""),
        ("transport", "App.transport", "NAME", ""),
        ("scheme", "TaskScheduler.scheme_name", "NAME", ""),
        ("usethreads", "App.use_threads", "=True", ""),
        ("dictdb", "App.db_class", "=DictDB", ""),
        ("sqlitedb", "App.db_class", "=SQLiteDB", ""),
        ("mongodb", "App.db_class", "=MongoDB", ""),
    ];
}

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpukernel controller --ip 10.0.0.2 --profile-dir /shared/ipp --hosts 64")]
pub struct Args {
    /// Keep the key, the ports and the cell log here, so that they outlive the process
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The slice's name
    #[arg(long)]
    name: Option<String>,
    /// How many hosts the slice has [default: any number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    hosts: Option<u32>,
    /// Listen on the 14 ports from this one [default: any]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..=65522))]
    base_port: Option<u16>,
    /// Take ipyparallel's clients and engines, which are not encrypted, only on loopback
    #[arg(long)]
    plain_on_loopback: bool,
    /// Take the signing key from this file [default: a new key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Run this file, if it exists, as one cell whenever all hosts are present and fresh
    #[arg(long, value_name = "FILE.py")]
    init: Option<PathBuf>,
    /// The most that the cell log keeps, in MiB
    #[arg(long, value_name = "MIB", default_value_t = journal::DEFAULT_SIZE >> 20)]
    #[arg(env = "TPUKERNEL_LOG_MIB", hide_env_values = true)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 30))]
    log_size: u64,
    /// The most that ipyparallel's clients may have waiting for an answer, in MiB
    #[arg(long, value_name = "MIB", default_value_t = (Limits::default().waiting_bytes >> 20) as u32)]
    max_waiting: u32,
    #[command(flatten)]
    given: Given<IpController>,
}

/// One address serves engines and clients.
fn address(options: &mut Options) -> Result<Option<IpAddr>> {
    for name in ["App.transport", "App.engine_transport", "App.client_transport"] {
        options.only(
            name,
            &["tcp"],
            "tpukernel listens only on TCP",
            "leave it out; by default only this machine can connect",
        )?;
    }
    let (both, engines, clients) =
        (options.take("App.ip"), options.take("App.engine_ip"), options.take("App.client_ip"));
    let resolve = |setting: &Setting| match setting.text()?.trim().trim_matches(['[', ']']) {
        "" | "*" => Ok(IpAddr::from([0; 4])),
        host => {
            let found = (host, 0).to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
            let why = format!("`{host}` is not an address, or a name that has one");
            found
                .map(|found| found.ip())
                .ok_or_else(|| setting.refuse(&why, "give an address of this machine, or * for all"))
        }
    };
    let [for_engines, for_clients] =
        [&engines, &clients].map(|side| side.as_ref().or(both.as_ref()).map(resolve).transpose());
    let (for_engines, for_clients) = (for_engines?, for_clients?);
    match engines.or(clients).filter(|_| for_engines.unwrap_or(LOOPBACK) != for_clients.unwrap_or(LOOPBACK)) {
        Some(setting) => Err(setting.refuse("engines and clients share one address", "give it with --ip")),
        None => Ok(for_engines),
    }
}

/// Ports as ipyparallel writes them: `10101-10114`, `10101,10105` or a list.
fn port_list(options: &mut Options, name: &str) -> Result<VecDeque<u16>> {
    let Some(setting) = options.take(name) else { return Ok(VecDeque::new()) };
    let mut ports = VecDeque::new();
    for item in setting.items()?.join(",").split(',').filter(|item| !item.trim().is_empty()) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range =
            first.trim().parse::<u16>().ok().zip(last.trim().parse().ok()).filter(|(first, last)| first <= last);
        let why = format!("`{item}` is not a port or a range of ports");
        let (first, last) = range.ok_or_else(|| setting.refuse(&why, "write them as 10101-10114"))?;
        ports.extend(first..=last);
    }
    Ok(ports)
}

/// In the order of [`Port::ALL`], with 0 for any.
fn ports(options: &mut Options) -> Result<[u16; 14]> {
    let mut ports = [0; 14];
    let pair = |channel| [Port::Client(channel), Port::Engine(channel)];
    for (name, named) in [
        ("App.regport", &[Port::Registration][..]),
        ("App.notifier_port", &[Port::Notification]),
        ("App.hb", &[Port::Ping, Port::Pong]),
        ("App.mux", &pair(Channel::Mux)),
        ("App.task", &pair(Channel::Task)),
        ("App.control", &pair(Channel::Control)),
        ("App.iopub", &pair(Channel::Iopub)),
    ] {
        for (port, number) in named.iter().zip(port_list(options, name)?) {
            Port::ALL.iter().zip(&mut ports).filter(|(its, _)| *its == port).for_each(|(_, slot)| *slot = number);
        }
    }
    let [shared, engines, clients] =
        ["App.ports", "App.engine_ports", "App.client_ports"].map(|name| port_list(options, name));
    let (mut shared, mut engines, mut clients) = (shared?, engines?, clients?);
    let has_pool = !shared.is_empty();
    for (at, port) in Port::ALL.into_iter().enumerate() {
        let own = if port.is_for_engines() { &mut engines } else { &mut clients };
        if ports[at] == 0 {
            let mut pool = std::iter::from_fn(|| own.pop_front().or_else(|| shared.pop_front()));
            ports[at] = pool.find(|number| !ports.contains(number)).unwrap_or(0);
        }
    }
    if has_pool && ports.contains(&0) {
        options.warnings.push("the controller needs 14 ports, so some are outside those given".into());
    }
    Ok(ports)
}

fn limits(options: &mut Options, max_waiting: u32) -> Result<Limits> {
    let usual = Limits::default();
    let mut number = |name, usual| options.parse(name, "a whole number from 0").map(|given| given.unwrap_or(usual));
    let mut limits = Limits {
        hwm: number("TaskScheduler.hwm", usual.hwm)?,
        history_records: number("DictDB.record_limit", usual.history_records)?,
        history_bytes: number("DictDB.size_limit", usual.history_bytes)?,
        waiting_bytes: (max_waiting as usize) << 20,
    };
    let mut warn = |name, is_usual: &mut dyn FnMut(String) -> bool, instead| {
        if let Some(setting) =
            options.take(name).filter(|setting| !is_usual(setting.text().unwrap_or_default().to_lowercase()))
        {
            options.warnings.push(format!("{} has no effect: {instead}", setting.origin));
        }
    };
    warn("TaskScheduler.scheme_name", &mut |scheme| scheme == "leastload", "a task goes to the least loaded engine");
    let mut is_in_memory = |class: String| {
        if class.ends_with("nodb") {
            limits.history_records = 0;
        }
        class.ends_with("nodb") || class.ends_with("dictdb")
    };
    warn("App.db_class", &mut is_in_memory, "the history is kept in memory, and ends with the controller");
    Ok(limits)
}

/// Takes the key, the address and the ports from the files of an earlier controller.
fn reuse(config: &mut Config, keeps_address: bool) -> Result<()> {
    for file in [&config.client_file, &config.engine_file] {
        if !file.try_exists().context(format_args!("can't read {}", file.display()))? {
            return Ok(());
        }
    }
    let (client, engine) = (ConnectionFile::read(&config.client_file)?, ConnectionFile::read(&config.engine_file)?);
    for (port, number) in Port::ALL.into_iter().zip(&mut config.ports) {
        *number = if port.is_for_engines() { &engine } else { &client }.port(port.name(), 0)?;
    }
    config.key = Some(engine.key_text().into());
    config.ip = engine.interface().filter(|_| keeps_address).unwrap_or(config.ip);
    Ok(())
}

pub async fn run(args: Args, platform: Platform) -> Result<()> {
    let (profile, mut options) = Profile::open(args.given, args.state_dir.is_some() && args.name.is_some())?;
    let restores = options.is_true("App.restore_engines")?;
    if restores {
        options
            .warnings
            .push("--restore acts as --reuse: tpukernel's engines rejoin by themselves, ipyparallel's don't".into());
    }
    let reuses = options.is_true("App.reuse_files")? || restores;
    let (ip, ports, key) = (address(&mut options)?, ports(&mut options)?, profile::key(&mut options)?);
    let ping = options.parse::<NonZeroU32>("HeartMonitor.period", "a number of milliseconds above 0")?;
    let ping = Duration::from_millis(ping.map_or(3000, NonZeroU32::get).into());
    let mut config = Config {
        settings: Settings {
            name: args.name,
            hosts: args.hosts,
            ping,
            limits: limits(&mut options, args.max_waiting)?,
        },
        ip: ip.unwrap_or(LOOPBACK),
        is_plain_local: args.plain_on_loopback,
        location: options.text("App.location")?.unwrap_or_else(process::hostname),
        ports: args.base_port.map_or(ports, |base| std::array::from_fn(|at| base + at as u16)),
        key: args.key_file.as_deref().map(profile::read_key).transpose()?.or(key),
        has_key_file: args.key_file.is_some(),
        client_file: profile.connection_file("client"),
        engine_file: profile.connection_file("engine"),
        keeps_files: reuses || args.state_dir.is_some(),
        client_ssh: options.text("App.ssh_server")?.unwrap_or_default(),
        engine_ssh: options.text("App.engine_ssh_server")?.unwrap_or_default(),
        state: args.state_dir,
        log_size: args.log_size << 20,
        init: args.init,
    };
    if reuses {
        reuse(&mut config, ip.is_none())?;
    }
    options.warn_of_the_rest();
    tpukernel_controller::serve(config, platform).await
}
