//! `tpukernel chip-holders`: one host's side of `free`.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tpukernel_base::process::{self, Process};
use tpukernel_base::{Context, Error, Result};

use tpukernel_slice::devices::{has_chips, is_chip};

const LOCK: &str = "/tmp/libtpu_lockfile";

#[derive(Debug, clap::Args)]
pub struct HoldersArgs {
    /// Look for the holders of these files, in place of the chips and libtpu's lock.
    #[arg(long, env = "TPUKERNEL_CHIP_FILES", value_delimiter = ':')]
    files: Vec<PathBuf>,
    /// First end this process of an earlier report, if it is still a holder.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Process>(text))]
    end: Vec<Process>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub holders: Vec<Holder>,
    pub remark: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Holder {
    pub process: Process,
    pub user: String,
    pub command: String,
    /// `chips`, `lock`, or the names of the files that were asked about.
    pub holds: Vec<String>,
    pub is_worker: bool,
}

/// This host's [`Report`], as JSON.
pub fn holders(args: HoldersArgs) -> Result<String> {
    if !cfg!(target_os = "linux") {
        return Err(Error::new("only Linux hosts have TPU chips"));
    }
    let is_real = args.files.is_empty() && has_chips();
    // SAFETY: `geteuid` can't fail.
    let uid = unsafe { libc::geteuid() };
    if let Some(report) = (is_real && uid != 0).then(|| as_root(&args.end)).flatten() {
        return Ok(report);
    }
    let files: Vec<PathBuf> = args.files.iter().map(|file| file.canonicalize().unwrap_or(file.clone())).collect();
    if !args.end.is_empty() {
        let doomed =
            scan(&files).0.into_iter().map(|holder| holder.process).filter(|process| args.end.contains(process));
        // After `jax.distributed.initialize`, a process takes SIGTERM as a notice of preemption and lives on.
        process::stop_all(&doomed.collect::<Vec<_>>(), Duration::from_secs(3));
    }
    let (holders, some_hidden) = scan(&files);
    let user = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()).unwrap_or(uid);
    let foreign_lock = std::fs::metadata(LOCK).ok().map(|lock| lock.uid()).filter(|owner| user != 0 && *owner != user);
    let remark = match foreign_lock {
        _ if !is_real => None,
        _ if some_hidden => Some("other users' processes can't be seen without sudo, and may hold the chips".into()),
        Some(owner) if holders.is_empty() => {
            Some(format!("{LOCK} was left by {}, which can stop libtpu; remove it with sudo", user_name(owner)))
        }
        _ => None,
    };
    serde_json::to_string(&Report { holders, remark }).context("can't encode the report")
}

/// The same report from root, who sees other users' processes and containers, if sudo asks for no password.
fn as_root(end: &[Process]) -> Option<String> {
    let mut sudo = Command::new("sudo");
    sudo.arg("-n").arg(std::env::current_exe().ok()?).arg("chip-holders");
    sudo.args(end.iter().map(|process| format!("--end={}", serde_json::json!(process))));
    let output = sudo.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

/// The holders, and whether some processes could not be looked into.
fn scan(files: &[PathBuf]) -> (Vec<Holder>, bool) {
    let label = |path: &str| match path.trim_end_matches(" (deleted)") {
        path if !files.is_empty() => files.iter().any(|file| file.as_os_str() == path).then(|| path.to_owned()),
        LOCK => Some("lock".into()),
        path => is_chip(path).then(|| "chips".into()),
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let (mut holders, mut some_hidden) = (Vec::new(), false);
    for process in entries.filter_map(|entry| Process::find(entry.file_name().to_str()?.parse().ok()?)) {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.pid));
        some_hidden |= descriptors.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        let open =
            descriptors.into_iter().flatten().flatten().filter_map(|entry| std::fs::read_link(entry.path()).ok());
        let mut holds: BTreeSet<String> = open.filter_map(|path| label(path.to_str()?)).collect();
        // A mapping keeps a device busy after its descriptor is closed.
        holds.extend(read(process.pid, "maps").lines().filter_map(|line| label(&line[line.find('/')?..])));
        if !holds.is_empty() {
            holders.push(describe(process, holds));
        }
    }
    (holders, some_hidden)
}

fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}

fn describe(process: Process, holds: BTreeSet<String>) -> Holder {
    let status = read(process.pid, "status");
    let number =
        |field: &str| status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    let parent = number("PPid:").map(|parent| read(parent, "cmdline")).unwrap_or_default();
    let is_worker =
        matches!(parent.split('\0').collect::<Vec<_>>()[..], [program, "engine", ..] if program.ends_with("tpukernel"));
    // It is shown in the user's terminal, and anyone on the host may have chosen it.
    let command = read(process.pid, "cmdline").replace(char::is_control, " ");
    let command = command.split_whitespace().collect::<Vec<_>>().join(" ");
    let command = command.char_indices().nth(120).map_or(command.clone(), |(at, _)| format!("{}...", &command[..at]));
    Holder {
        user: number("Uid:").map(user_name).unwrap_or_default(),
        command,
        holds: Vec::from_iter(holds),
        is_worker,
        process,
    }
}

/// From the file alone, since a static binary can't load the host's name services.
fn user_name(uid: u32) -> String {
    let (users, uid) = (std::fs::read_to_string("/etc/passwd").unwrap_or_default(), uid.to_string());
    let line = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    line.and_then(|line| line.split(':').next()).unwrap_or(&uid).into()
}
