//! `tpukernel run`.

pub mod check;
mod watch;

use std::convert::Infallible;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use tpukernel_base::{Error, ErrorKind, Ranks, Result, text};
use tpukernel_client::Client;
use tpukernel_client::magics::sync_imports;
use tpukernel_deploy::Slice;
use tpukernel_slice::Progress;
use tpukernel_slice::host;
use tpukernel_wire::protocol::{CellId, Cursor, Ending, HostState, Request, Run, Task, Verdict, View};

pub use self::watch::Signals;
use self::watch::Watch;
use crate::slices::{Connected, WhichController};
use crate::terminal::{Reporter, say};

/// How often a running cell's controller is asked for a sign of life, and how long it has to give one.
const SILENCE: Duration = Duration::from_secs(3);
/// How long `--restarts` waits for a host that is being replaced.
const RETURN_PATIENCE: Duration = Duration::from_secs(30 * 60);

#[derive(Debug, clap::Args)]
#[command(override_usage = "tpukernel run [OPTIONS] (-c CODE | FILE.py [ARGS]... | -- COMMAND...)")]
#[command(after_help = "Code and files run in the hosts' Python, and see the notebook's variables. \
A command is a new process.

Examples:
  tpukernel run -c 'import jax; print(jax.local_devices())'
  tpukernel run train.py --steps 100
  tpukernel run --env XLA_FLAGS=--xla_dump_to=/tmp/xla --restarts 3 -- python train.py")]
pub struct Args {
    /// Run this code as a cell
    #[arg(short = 'c', value_name = "CODE", allow_hyphen_values = true)]
    code: Option<String>,
    /// A Python file of this machine (- for stdin) and its arguments; after --, a command of the hosts
    #[arg(
        value_name = "FILE.py|COMMAND",
        trailing_var_arg = true,
        required_unless_present = "code",
        conflicts_with = "code"
    )]
    argv: Vec<String>,
    /// The hosts to run on, such as 0-3,8 [default: all]
    #[arg(short, long, value_name = "RANKS", allow_hyphen_values = true)]
    targets: Option<String>,
    /// Set a variable for the command; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = host::parse_env)]
    env: Vec<(String, String)>,
    /// Start the command again, up to this many times, when it fails
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Run at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long, conflicts_with = "restarts")]
    now: bool,
    /// In a terminal too, fold only lines that are equal byte for byte
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    which: WhichController,
}

impl Args {
    fn task(&self) -> Result<Task> {
        // clap drops the `--` that tells a command from a file.
        let is_command = std::env::args_os().rev().nth(self.argv.len()).is_some_and(|word| word == "--");
        if is_command && !self.argv.is_empty() {
            return Ok(Task::Command { argv: self.argv.clone(), env: self.env.iter().cloned().collect() });
        }
        if !self.env.is_empty() || self.restarts > 0 {
            return Err(Error::usage("--env and --restarts are for a command, which is a new process")
                .hint("put the command after `--`, as in `tpukernel run --env A=1 -- python train.py`"));
        }
        let Some(file) = self.argv.first() else { return Ok(Task::Code(self.code.clone().unwrap_or_default())) };
        let read = || {
            let mut bytes = Vec::new();
            if file == "-" { std::io::stdin().read_to_end(&mut bytes).map(|_| bytes) } else { std::fs::read(file) }
        };
        let bytes = read().map_err(|cause| {
            Error::usage(format!("can't read the Python file {file}: {cause}"))
                .hint(format!("to run a program of the hosts, put `--` first: `tpukernel run -- {file}`"))
        })?;
        let is_bytes = declares_encoding(&bytes) && !bytes.is_ascii();
        let source =
            if is_bytes { Some(bytes.iter().copied().map(char::from).collect()) } else { text::decode(&bytes) };
        let source = source.ok_or_else(|| {
            Error::usage(format!("{file} is not UTF-8 text"))
                .hint("save it as UTF-8, or start it with a line such as `# coding: latin-1`")
        })?;
        Ok(Task::Script { source, argv: self.argv.clone(), is_bytes })
    }
}

/// Whether a file may name its encoding, as PEP 263 says. Only the hosts' Python knows every name, so it decodes.
fn declares_encoding(file: &[u8]) -> bool {
    let names_one = |line: &[u8]| line.windows(7).any(|word| word == b"coding:" || word == b"coding=");
    file.split(|byte| *byte == b'\n').take(2).any(|line| line.trim_ascii_start().starts_with(b"#") && names_one(line))
}

pub async fn run(args: Args) -> Result<()> {
    let task = args.task()?;
    let connected = args.which.connect(&Reporter::new()).await?;
    let (stop_on_failure, mut signals) = (matches!(task, Task::Command { .. }), Signals::listen()?);
    if let (Task::Script { source, .. }, Some(file), false) =
        (&task, args.argv.first().filter(|it| Path::new(it).is_file()), args.now)
    {
        let sync = async |invocation: &_| sync_imports(invocation, file, source.clone(), args.targets.clone()).await;
        crate::magic::invoke(&connected, &mut signals, sync, |_| {}).await?;
    }
    for attempt in 1.. {
        let run = Run { stop_on_failure, now: args.now, ..Run::new(task.clone(), args.targets.clone(), View::Events) };
        let mut watch = Watch::new(&connected.file, false);
        watch.exact |= args.exact;
        let ending = tokio::select! {
            ending = watch.show(&connected.client, Request::Run(run), Some(&mut signals)) => ending?,
            never = explain_silences(&connected) => match never {},
        };
        if ending.verdict != Verdict::Error || attempt > args.restarts {
            return conclude(&ending, if stop_on_failure { "the command" } else { "the cell" }, &watch.culprits());
        }
        say(&format!("the command failed; restart {attempt} of {}", args.restarts));
        tokio::select! {
            waited = await_hosts(&connected.client, args.targets.as_deref()) => waited?,
            () = signals.next() => break,
        }
    }
    Err(Error::of(ErrorKind::Interrupted, "the command was interrupted"))
}

/// Says why the controller has gone quiet, as soon as the backend knows. The cell may go on, so the wait does too.
async fn explain_silences(Connected { client, slice, .. }: &Connected) -> Infallible {
    let mut told = None;
    loop {
        tokio::time::sleep(SILENCE).await;
        if let Ok(Ok(_)) = tokio::time::timeout(SILENCE, client.status()).await {
            told = None;
        } else if let Some(Slice { record, backend }) =
            slice.as_ref().filter(|slice| told.is_none() && slice.record.is_saved())
        {
            told = backend.diagnose(record, &Ranks::default()).await;
            told.iter().for_each(|diagnosis| say(&format!("waiting for the controller: {}", diagnosis.error)));
        }
    }
}

/// Shows a cell from its start to its end. With `as_progress`, all of it goes to stderr.
pub async fn follow(connection_file: &Path, cell: Option<CellId>, as_progress: bool) -> Result<()> {
    let request = Request::Follow { cell, view: View::Events, cursor: Cursor::default() };
    let client = Client::connect(connection_file).await?;
    let mut watch = Watch::new(connection_file, as_progress);
    conclude(&watch.show(&client, request, None).await?, "the cell", &watch.culprits())
}

async fn await_hosts(client: &Client, targets: Option<&str>) -> Result<()> {
    let (progress, started) = (Reporter::new(), Instant::now());
    while started.elapsed() < RETURN_PATIENCE {
        let hosts = client.status().await?.hosts;
        let targets = hosts.iter().map(|host| host.rank).collect::<Ranks>().select(targets.unwrap_or("all"))?;
        let is_away = |state, has_engine: bool| !has_engine || matches!(state, HostState::Starting | HostState::Lost);
        let away =
            hosts.iter().filter(|host| targets.contains(host.rank) && is_away(host.state, host.engine_pid.is_some()));
        let away: Ranks = away.map(|host| host.rank).collect();
        if away.is_empty() {
            break;
        }
        progress.step(&format!("waiting for {} to come back", away.named()));
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

fn conclude(ending: &Ending, what: &str, culprits: &Ranks) -> Result<()> {
    match ending.verdict {
        Verdict::Ok => Ok(()),
        Verdict::Error if !culprits.is_empty() => Err(Error::new(format!("{what} failed on {}", culprits.named()))),
        Verdict::Error => Err(Error::new(format!("{what} did not finish well on {}", ending.failed.named()))),
        Verdict::Refused => Err(Error::new(format!("{what} was refused"))),
        Verdict::Interrupted => Err(Error::of(ErrorKind::Interrupted, format!("{what} was interrupted"))),
    }
}
