//! What this machine remembers about a running slice.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpukernel_base::process::{Process, whoami};
use tpukernel_base::{Context, Error, ErrorKind, Result, files};

use crate::Progress;

pub const FORMAT: u32 = 1;
const FILE: &str = "slice.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub name: String,
    /// `local`, `kubernetes` or `ssh`.
    pub backend: String,
    /// The name in the catalogue, if the hosts have one.
    pub shape: Option<String>,
    pub hosts: u32,
    /// Who made it: `ada@laptop`. The first release recorded nobody.
    #[serde(default)]
    pub owner: Option<String>,
    /// The protocol version that its processes speak.
    #[serde(default = "first_protocol")]
    pub protocol: u32,
    /// With its token.
    pub notebook_url: Option<String>,
    /// The background processes on this machine, by role. `down` stops them all.
    pub processes: BTreeMap<String, Process>,
    /// What the backend needs to find the slice again and to repair it.
    settings: serde_json::Value,
    /// The slice's own folder.
    #[serde(skip)]
    pub dir: PathBuf,
}

/// What a slice speaks if nothing says.
pub fn first_protocol() -> u32 {
    1
}

impl Record {
    pub fn home(&self) -> Home {
        Home(self.dir.ancestors().nth(2).unwrap_or(&self.dir).into())
    }

    /// `false` only if the record is known not to be there.
    pub fn is_saved(&self) -> bool {
        self.dir.join(FILE).try_exists().unwrap_or(true)
    }

    /// Makes this the record of a slice that exists already, and that `earlier` describes.
    pub fn continue_from(&mut self, earlier: &Record) {
        (self.owner, self.protocol) = (earlier.owner.clone(), earlier.protocol);
    }

    /// `It belongs to ada@laptop.`, if that is someone else.
    pub fn foreign_owner(&self) -> Option<String> {
        self.owner.as_ref().filter(|owner| **owner != whoami()).map(|owner| format!("It belongs to {owner}."))
    }

    /// Whether any of its processes on this machine lives.
    pub fn has_processes(&self) -> bool {
        self.processes.values().any(Process::is_alive)
    }

    pub fn save(&self) -> Result<()> {
        files::write_private(&self.dir.join(FILE), serde_json::to_vec_pretty(self).context("can't encode the record")?)
    }

    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.settings).map_err(|cause| {
            Error::of(ErrorKind::Damaged, format!("{} is damaged: {cause}", self.dir.join(FILE).display()))
        })
    }

    pub fn has_settings_of(&self, other: &Record) -> bool {
        self.settings == other.settings
    }

    pub fn set_settings(&mut self, settings: &impl Serialize) -> Result<()> {
        self.settings = serde_json::to_value(settings).context("can't encode the slice's settings")?;
        Ok(())
    }

    /// The client connection file that works from this machine.
    pub fn connection_file(&self) -> PathBuf {
        self.dir.join("security/ipcontroller-client.json")
    }

    /// Where a copy of `up --init`'s file is kept. It exists only if one was given.
    pub fn init_file(&self) -> PathBuf {
        self.dir.join("init.py")
    }

    pub fn log_file(&self, role: &str) -> PathBuf {
        self.dir.join(format!("{role}.log"))
    }

    pub fn is_running(&self, role: &str) -> bool {
        self.processes.get(role).is_some_and(Process::is_alive)
    }

    /// Every background process of the slice, and all that they start, has this variable in its environment.
    pub fn mark(&self) -> (&'static str, String) {
        ("TPUKERNEL_SLICE_DIR", self.dir.display().to_string())
    }

    /// Starts `command` in the background unless `role` is running. Save the record afterwards.
    pub fn ensure_running(&mut self, role: &str, command: &mut Command) -> Result<()> {
        if !self.is_running(role) {
            // The URL is a secret, which a cell's `%env` would show.
            let process =
                Process::spawn(command.envs([self.mark()]).env_remove("TPUKERNEL_NOTIFY"), &self.log_file(role))?;
            self.processes.insert(role.into(), process);
        }
        Ok(())
    }

    /// Waits until no other command is changing this slice, and keeps others out until the result is dropped.
    pub async fn lock(&self, progress: &dyn Progress) -> Result<File> {
        let (path, mut has_told) = (self.dir.join("lock"), false);
        let cant_lock = |cause| Error::new(format!("can't lock {}: {cause}", self.dir.display()));
        loop {
            // Opened anew each time, since the command that we wait for may be a `down`, which removes the file.
            files::create_private_dir(&self.dir)?;
            let file = files::append_private(&path).map_err(cant_lock)?;
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(cause)) => return Err(cant_lock(cause)),
                Err(TryLockError::WouldBlock) => {}
            }
            if !std::mem::replace(&mut has_told, true) {
                let name = &self.name;
                progress.note(&format!(
                    "waiting for another tpukernel command on `{name}`; if it is a stuck `up`, Ctrl-C it"
                ));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// The folder of records: `TPUKERNEL_HOME`, else `tpukernel` in the user's XDG state folder.
#[derive(Debug, Clone)]
pub struct Home(pub PathBuf);

impl Home {
    pub fn from_env() -> Result<Self> {
        let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let state = || path("XDG_STATE_HOME").or_else(|| Some(path("HOME")?.join(".local/state")));
        let home = path("TPUKERNEL_HOME").or_else(|| Some(state()?.join("tpukernel")));
        let home = home.ok_or_else(|| Error::new("there is no home folder for records").hint("set TPUKERNEL_HOME"))?;
        std::path::absolute(home).map(Self).context("can't find the current folder")
    }

    fn dir(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join("slices").join(check_name(name)?))
    }

    /// A record that is not saved yet.
    pub fn new_record(&self, name: &str, backend: &str, shape: Option<String>, hosts: u32) -> Result<Record> {
        Ok(Record {
            format: FORMAT,
            name: name.into(),
            backend: backend.into(),
            shape,
            hosts,
            owner: Some(whoami()),
            protocol: tpukernel_protocol::VERSION,
            notebook_url: None,
            processes: BTreeMap::new(),
            settings: serde_json::Value::Null,
            dir: self.dir(name)?,
        })
    }

    pub fn load(&self, name: &str) -> Result<Option<Record>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let dir = self.dir(name)?;
        let path = dir.join(FILE);
        let Some(bytes) = files::read_if_present(&path)? else { return Ok(None) };
        let damaged = |cause: serde_json::Error| {
            Error::of(ErrorKind::Damaged, format!("the record {} is damaged: {cause}", path.display()))
                .hint(format!("`tpukernel down --name {name}` stops what is left of it on this machine"))
        };
        let Versioned { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
        if format > FORMAT {
            return Err(Error::of(
                ErrorKind::Incompatible,
                format!("{} has format {format}, from a newer tpukernel", path.display()),
            )
            .hint("upgrade tpukernel"));
        }
        Ok(Some(Record { dir, ..serde_json::from_slice(&bytes).map_err(damaged)? }))
    }

    /// The names of the recorded slices, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let folder = self.0.join("slices");
        let list = || -> std::io::Result<Vec<String>> {
            let mut names = Vec::new();
            for entry in std::fs::read_dir(&folder)? {
                let entry = entry?;
                if entry.path().is_dir() && entry.path().join(FILE).try_exists()? {
                    names.push(entry.file_name().to_string_lossy().into_owned());
                }
            }
            names.sort();
            Ok(names)
        };
        match list() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.context(format_args!("can't read {}", folder.display())),
        }
    }

    /// The slice called `name`, or the only one.
    pub fn find(&self, name: Option<&str>) -> Result<Record> {
        let names = self.names()?;
        let start = "start one with `tpukernel up --local --slice v5litepod-16`";
        let name = match (name, &names[..]) {
            (Some(name), _) => name,
            (None, [only]) => only,
            (None, []) => return Err(Error::of(ErrorKind::NotFound, "no slice is running").hint(start)),
            (None, _) => return Err(several(&names)),
        };
        self.load(name)?.ok_or_else(|| {
            let hint = if names.is_empty() { start.into() } else { format!("these are: {}", names.join(", ")) };
            Error::of(ErrorKind::NotFound, format!("no slice named `{name}` is running")).hint(hint)
        })
    }
}

pub fn several(names: &[String]) -> Error {
    Error::usage(format!("several slices are running: {}", names.join(", ")))
        .hint("pick one with --name or TPUKERNEL_NAME")
}

/// A name becomes a folder, a DNS label and a tmux session, so it keeps to what all of them allow.
pub fn check_name(name: &str) -> Result<&str> {
    let allowed = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if allowed && name.len() <= 40 && name.starts_with(|c: char| c.is_ascii_lowercase()) && !name.ends_with('-') {
        return Ok(name);
    }
    Err(Error::usage(format!("`{name}` can't name a slice"))
        .hint("use up to 40 lower-case letters, digits and dashes, starting with a letter"))
}
