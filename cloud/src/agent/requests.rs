//! What the user's machine asks of a host's agent, and what it answers. Each is one line of JSON on SSH's standard
//! input or output, so that neither the key nor the user's variables are ever on a command line.

use std::net::{IpAddr, SocketAddr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tpukernel_base::{Context, Error, ErrorKind, Rank, Result};

use super::container::RunFlags;

/// The reply to a request that went well and gives nothing.
pub const DONE: &str = r#"{"ok":null}"#;

#[derive(Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub enum Request {
    /// Gives [`Inspection`].
    Inspect,
    /// Gives [`ControllerStarted`].
    StartController { origin: Origin, controller: Controller, init: Option<String> },
    /// Gives what the user must be told.
    StartEngine { origin: Origin, launch: Launch, connection: String },
    /// Gives [`Status`].
    Status { role: Role },
    /// Gives [`Ran`].
    Exec { arguments: Vec<String> },
    /// Gives a port, and hands these files to other hosts there until standard input closes.
    Share { at: SocketAddr, key: String, files: Vec<SharedFile> },
    /// Takes a file from a host that shares it.
    Fetch { from: SocketAddr, key: String, file: SharedFile },
    /// With `container`, it looks for one even if the folder has no note of it. The agents of all releases know this
    /// request, which is what lets `down` stop their slices.
    Stop { container: bool },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Controller,
    Engine,
}

/// Who made a slice, and with what.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub owner: Option<String>,
    pub protocol: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Controller {
    pub name: String,
    pub hosts: u32,
    pub ip: IpAddr,
    pub base_port: Option<u16>,
}

/// How a host's engine is started.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub name: String,
    pub rank: Rank,
    pub hosts: u32,
    pub worker: Worker,
    /// For a host without chips, where JAX can't find its peers by itself.
    pub jax_coordinator: Option<String>,
    /// Where it offers pushes to other hosts, if a firewall lets only some ports through.
    pub relay_port: Option<u16>,
    /// Where PyTorch's hosts meet.
    pub master: Option<std::net::SocketAddr>,
}

/// Where the worker runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub python: Option<String>,
    pub env: Vec<(String, String)>,
    pub conda_env: Option<String>,
    pub docker_image: Option<String>,
    pub docker_run_flags: Vec<String>,
}

impl Worker {
    /// Of the variables that the user set, any of which may be a credential.
    pub fn given_values(&self) -> Vec<String> {
        let of_container = RunFlags::split(&self.docker_run_flags).variables;
        self.env.iter().cloned().chain(of_container).map(|(_, value)| value).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct SharedFile {
    pub name: String,
    pub sha256: String,
}

/// What runs from a rank's folder.
#[derive(Default, Serialize, Deserialize)]
pub struct Inspection {
    /// `None` until something has been started.
    pub origin: Option<Origin>,
    /// The settings of the controller, if it runs.
    pub controller: Option<Controller>,
    /// The settings of the engine, if it runs.
    pub engine: Option<Launch>,
    /// The content id of the `--init` file, if there is one.
    pub init: Option<String>,
    /// False only if it is known that no cell runs, nor anything that a dead engine's cell started.
    pub may_be_busy: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ControllerStarted {
    pub client_file: String,
    pub engine_file: String,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub running: bool,
    pub log: String,
}

#[derive(Serialize, Deserialize)]
pub struct Ran {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Request {
    pub fn line(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string(self).context("can't encode a request")? + "\n").into())
    }

    pub(super) fn read() -> Result<Self> {
        let mut line = String::new();
        std::io::stdin().read_line(&mut line).context("can't read the request")?;
        // The cause could quote the request, with the user's variables.
        serde_json::from_str(&line).map_err(|_| other_release())
    }
}

fn other_release() -> Error {
    Error::of(ErrorKind::Incompatible, "tpukernel on the host is of another release")
        .hint("`tpukernel up` starts the slice afresh with this one")
}

/// The error of a request that would change what runs.
pub fn runs_otherwise(name: &str) -> Error {
    Error::new(format!("a slice named `{name}` already runs here, with other settings")).hint(format!(
        "give the same settings to take it over, or pick a --name; `tpukernel down --name {name}` ends it, on a \
         machine that has it"
    ))
}

pub fn write_reply<T: Serialize>(outcome: Result<T>) -> Result<String> {
    let reply = match outcome {
        Ok(value) => json!({"ok": serde_json::to_value(value).context("can't encode a reply")?}),
        Err(Error { kind, message, hint }) => json!({"error": message, "kind": kind, "hint": hint}),
    };
    Ok(reply.to_string())
}

pub fn read_reply<T: DeserializeOwned>(line: &str) -> Result<T> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Reply {
        Failed {
            error: String,
            #[serde(default)]
            kind: ErrorKind,
            hint: Option<String>,
        },
        Done {
            ok: Value,
        },
    }
    match serde_json::from_str(line).context("tpukernel on the host gave no answer")? {
        Reply::Failed { error, kind, hint } => Err(Error { kind, message: error, hint }),
        Reply::Done { ok } => T::deserialize(ok).map_err(|_| other_release()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_crosses_with_its_kind_and_hint() {
        let error = Error::of(ErrorKind::Denied, "no").hint("ask");
        assert_eq!(read_reply::<()>(&write_reply::<()>(Err(error.clone())).unwrap()), Err(error));
        assert_eq!(write_reply(Ok(())).unwrap(), DONE);
        assert_eq!(read_reply::<()>(DONE), Ok(()));
    }

    #[test]
    fn silence_is_not_success() {
        assert!(read_reply::<()>("").is_err() && read_reply::<()>("{}").is_err());
        assert_eq!(read_reply::<u16>(DONE).unwrap_err().kind, ErrorKind::Incompatible);
    }

    #[test]
    fn the_first_releases_agent_understands_stop() {
        #[derive(Deserialize)]
        #[serde(tag = "do", rename_all = "snake_case")]
        enum First {
            Stop,
        }
        let First::Stop = serde_json::from_slice(&Request::Stop { container: true }.line().unwrap()).unwrap();
        assert_eq!(read_reply::<()>(r#"{"error":"no","hint":null}"#), Err(Error::new("no")));
    }
}
