//! Running things on one host with the system's OpenSSH.

use std::process::Stdio;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tpukernel_base::{Context, Error, ErrorKind, Rank, Result, text};
use tpukernel_deploy::upload::Upload;

use super::gateway::Turn;
use super::marks::{self, MARK, Marked};
use super::refusal::{Cause, Refusal, SSH_FAILED};
use super::settings::{Host, Login, Settings};
use crate::agent::folder::{BINARY, ID};
use crate::agent::requests::{Request, read_reply, write_reply};

/// How many hosts we talk to at a time.
pub const AT_ONCE: usize = 32;

/// No option of the user's can change these. ssh would take a shared connection before it looks at a host's key or
/// its proxy, and so reach whichever host had this address first.
const FIXED_OPTIONS: [&str; 2] = ["ControlPath=none", "RemoteCommand=none"];
const USUAL_OPTIONS: [&str; 4] =
    ["ConnectTimeout=30", "ServerAliveInterval=10", "ServerAliveCountMax=3", "LogLevel=INFO"];

/// One rank's folder on one host.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    /// The slice's name.
    pub slice: &'a str,
    /// The id of the slice that we take the folder to hold.
    pub id: &'a str,
    pub rank: Rank,
    /// The rank that names the folder. It is another only for what an earlier slice left on this host.
    pub folder: Rank,
    pub host: &'a Host,
    options: &'a [String],
    login: Option<&'a Login>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Bytes(&'a [u8]),
    /// From that offset on, with what shows how far it is.
    Upload(&'a Upload, u64, &'a (dyn Fn(&str) + Sync)),
}

impl Settings {
    pub fn remote<'a>(&'a self, slice: &'a str, rank: Rank) -> Result<Remote<'a>> {
        let host =
            self.hosts.get(rank as usize).ok_or_else(|| Error::usage(format!("the slice has no rank {rank}")))?;
        Ok(self.remote_on(host, slice, rank))
    }

    pub fn remotes<'a>(&'a self, slice: &'a str) -> Vec<Remote<'a>> {
        self.hosts.iter().zip(0..).map(|(host, rank)| self.remote_on(host, slice, rank)).collect()
    }

    fn remote_on<'a>(&'a self, host: &'a Host, slice: &'a str, rank: Rank) -> Remote<'a> {
        let login = host.tpu.and_then(|index| self.tpus.get(index)).map(|placed| &placed.login);
        Remote { slice, id: &self.id, rank, folder: rank, host, options: &self.ssh_options, login }
    }
}

fn no_ssh(cause: std::io::Error) -> Error {
    Error::new(format!("can't run ssh: {cause}")).hint("install the OpenSSH client")
}

/// The settings that ssh would use for one destination.
pub struct Configuration(String);

impl Configuration {
    pub async fn of(destination: &str, options: &[String]) -> Result<Self> {
        let mut ssh = Command::new("ssh");
        ssh.args(["-G", "-T"]).args(options.iter().flat_map(|option| ["-o", option])).args(["--", destination]);
        let output = ssh.stdin(Stdio::null()).output().await.map_err(no_ssh)?;
        if !output.status.success() {
            let complaint = text::indent(text::last_lines(&String::from_utf8_lossy(&output.stderr), 3));
            return Err(Error::usage(format!("ssh can't use its options for {destination}:\n{complaint}")));
        }
        Ok(Self(String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    /// `key` is in lower case.
    pub fn values(&self, key: &str) -> Vec<&str> {
        self.0.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).collect()
    }

    /// A ProxyCommand may hold a token, so it is not quoted.
    pub fn gateway(&self) -> Option<String> {
        let jump = self.values("proxyjump").first().map(|host| format!("the jump host {host}"));
        jump.or(self.values("proxycommand").first().map(|_| "the ProxyCommand".into()))
    }
}

impl<'a> Remote<'a> {
    /// Another slice's folder on this host.
    pub fn in_folder(self, folder: Rank, id: &'a str) -> Self {
        Self { folder, id, ..self }
    }

    /// The command that runs `script`, one line of POSIX shell, with `$d` set to the folder.
    pub fn command_line(&self, flags: &[&str], script: &str) -> Vec<String> {
        let script = format!(r#"d="$HOME/.tpukernel/{}/{}"; {script}"#, self.slice, self.folder);
        let command = format!("sh -c {}", quoted(&script));
        // Of two values for one option, ssh takes the first.
        let mut line = vec!["ssh"];
        line.extend(FIXED_OPTIONS.iter().flat_map(|option| ["-o", option]));
        line.extend(flags);
        let login = self.login.map(Login::options).unwrap_or_default();
        let options = self.host.options.iter().chain(self.options).chain(&login).map(String::as_str);
        line.extend(options.chain(USUAL_OPTIONS).flat_map(|option| ["-o", option]));
        line.extend(["--", &self.host.destination, &command]);
        line.into_iter().map(Into::into).collect()
    }

    fn spawn_bare(&self, flags: &[&str], script: &str) -> Result<Child> {
        let line = self.command_line(&[&["-o", "BatchMode=yes"], flags].concat(), script);
        let mut ssh = Command::new("ssh");
        ssh.args(&line[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh.kill_on_drop(true).spawn().map_err(no_ssh)
    }

    /// Starts a script that goes on, for [`own_lines`].
    pub fn spawn(&self, flags: &[&str], script: &str) -> Result<Child> {
        self.spawn_bare(flags, &format!("echo; echo {MARK}; {script}"))
    }

    /// Gives standard output, standard error and ssh's status.
    async fn exchange(
        &self,
        script: &str,
        input: Input<'_>,
        on_begin: impl FnMut(),
    ) -> Result<(Marked, Marked, Option<i32>)> {
        let compress = if matches!(input, Input::Upload(..)) { "Compression=yes" } else { "Compression=no" };
        let flags = ["-T", "-o", "ClearAllForwardings=yes", "-o", compress];
        let mut ssh = self.spawn_bare(&flags, &marks::around(script))?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) = (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take())
        else {
            return Err(Error::new("ssh has no pipes"));
        };
        let feed = async move {
            match input {
                Input::Upload(upload, offset, show) => upload.send(offset, &mut stdin, show).await,
                // If ssh has closed its input, its status says why.
                Input::Bytes(bytes) => stdin.write_all(bytes).await.or(Ok(())),
            }
        };
        let (stdout, stderr) = tokio::select! {
            both = async { tokio::join!(Marked::read(stdout, on_begin), Marked::read(stderr, || {})) } => both,
            Err(error) = feed => return Err(error),
        };
        // ssh stays for as long as anything that the login has left running.
        let patience = Duration::from_secs(if stdout.status.is_some() { 1 } else { 60 });
        let ended = tokio::time::timeout(patience, ssh.wait()).await.ok().transpose().context("can't wait for ssh")?;
        Ok((stdout, stderr, ended.and_then(|status| status.code())))
    }

    async fn run_once(&self, script: &str, input: Input<'_>) -> Result<String, Refusal> {
        let mut turn = match &self.host.gateway {
            Some(gateway) => Some(Turn::at(gateway).await?),
            None => None,
        };
        let on_begin = || turn.take().into_iter().for_each(|turn| turn.end(None));
        let (stdout, stderr, ssh_status) = self.exchange(script, input, on_begin).await?;
        let Some(printed) = stdout.own else {
            let refusal = Refusal::of(self.host, &stdout.before, &stderr.before, ssh_status);
            turn.into_iter().for_each(|turn| turn.end(Some(&refusal)));
            return Err(refusal);
        };
        let (kind, otherwise) = match stdout.status {
            Some(0) => return Ok(printed),
            Some(status) => (ErrorKind::Other, format!("the command failed with status {status}")),
            None if ssh_status == Some(SSH_FAILED) => (ErrorKind::Unreachable, "the connection was lost".into()),
            None => (ErrorKind::Other, "the command was killed".into()),
        };
        Err(Error::of(kind, last_lines_or(&stderr.own.unwrap_or_default(), &otherwise)).into())
    }

    /// As [`Self::run`], for a caller that can mend a login.
    pub async fn attempt(&self, script: &str, input: Input<'_>) -> Result<String, Refusal> {
        let pace = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_factor(3.0).with_jitter();
        (|| self.run_once(script, input)).retry(pace).when(|refusal| refusal.cause == Cause::Dropped).await
    }

    /// Runs `script` with `input`, and returns what it printed.
    pub async fn run(&self, script: &str, input: Input<'_>) -> Result<String> {
        self.attempt(script, input).await.map_err(|refusal| refusal.error)
    }

    /// A shell test of whether the folder holds the slice that we mean.
    pub fn holds_slice(&self) -> String {
        format!(r#"[ "$(cat "$d/{ID}" 2>/dev/null)" = "{}" ]"#, self.id)
    }

    /// A script that prints the agent's reply to the request on its standard input.
    pub fn answer_script(&self) -> Result<String> {
        let absent = Error::of(ErrorKind::NotFound, "the slice is not on this host any more");
        let absent = quoted(&write_reply::<()>(Err(absent.hint("run `tpukernel up` again")))?);
        let (holds_slice, answer) = (self.holds_slice(), agent_script("answer"));
        Ok(format!(r#"if [ -x "$d/{BINARY}" ] && {holds_slice}; then exec {answer}; else echo {absent}; fi"#))
    }

    /// Has our agent on the host answer `request`.
    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        read_reply(&self.run(&self.answer_script()?, Input::Bytes(&request.line()?)).await?)
    }

    pub fn name(&self) -> String {
        format!("rank {} ({})", self.rank, self.host.label)
    }

    pub fn blame(&self, attempt: &str, error: Error) -> Error {
        error.during(format_args!("can't {attempt} {}", self.name()))
    }
}

/// Quoted so that bash, zsh, fish and tcsh, any of which may be the login shell, read it alike.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn last_lines_or(printed: &str, otherwise: &str) -> String {
    let lines: Vec<&str> = printed.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() { otherwise.into() } else { text::last_lines(&lines.join("\n"), 4).into() }
}

pub fn agent_script(verb: &str) -> String {
    format!(r#""$d/{BINARY}" tpu agent "$d" {verb}"#)
}

/// What a spawned script prints, or `None` if ssh ended before the script began.
pub async fn own_lines(ssh: &mut Child) -> Option<Lines<BufReader<ChildStdout>>> {
    let mut lines = BufReader::new(ssh.stdout.take()?).lines();
    loop {
        match lines.next_line().await {
            Ok(Some(line)) if line.trim() == MARK => return Some(lines),
            Ok(Some(_)) => {}
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {}
            _ => return None,
        }
    }
}
