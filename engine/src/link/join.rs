//! Finding a live controller and registering with it. Start order never matters: this tries until one accepts.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use serde::Deserialize;
use serde_json::json;
use tpukernel_base::{Context, Error, ErrorKind, Result};
use tpukernel_wire::connection::is_hopeless;
use tpukernel_wire::protocol::{
    INCOMPATIBLE_VERSION, RANK_TAKEN, Registration, RegistrationReply, SILENCE, check_version,
};
use tpukernel_wire::zmtp::{Plain, Socket};
use tpukernel_wire::{ConnectionFile, Key, Message, Session, WireError};

use crate::config::{Config, Source};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// ipyparallel's controller frees a dead engine's id after 11 pings.
const PINGS_TO_FREE_AN_ID: u32 = 13;

/// The connection to the registration port.
pub enum Line {
    Encrypted(Box<Socket>),
    /// To ipyparallel's controller, or to one of ours that is too old.
    Plain(Box<Plain>),
}

impl Line {
    fn send(&self, message: Message) {
        match self {
            Self::Encrypted(socket) => socket.send(message),
            Self::Plain(dealer) => dealer.send(message.into_frames()),
        }
    }

    async fn receive(&mut self, key: &Key) -> Option<Result<Message, WireError>> {
        match self {
            Self::Encrypted(socket) => socket.receive().await.transpose(),
            Self::Plain(dealer) => Some(key.open(dealer.receive().await?)),
        }
    }

    /// Sends a last message to ipyparallel's controller, and closes.
    pub async fn leave_with(self, message: Message, patience: Duration) {
        self.send(message);
        if let Self::Plain(dealer) = self {
            let _ = tokio::time::timeout(patience, dealer.close()).await;
        }
    }
}

pub struct Joined {
    pub file: ConnectionFile,
    pub session: Session,
    pub line: Line,
    pub reply: RegistrationReply,
}

fn read(config: &Config) -> Result<ConnectionFile> {
    let file = match &config.source {
        // It will never be any different.
        Source::Json(json) => ConnectionFile::parse(json.as_bytes(), "in IPP_CONNECTION_INFO")
            .map_err(|error| error.with_kind(ErrorKind::Usage))?,
        Source::File(path) => {
            // NFS remembers that a name was missing until it looks at the folder again.
            for folder in path.ancestors().skip(1).take(2) {
                let _ = std::fs::read_dir(folder).map(|mut entries| entries.next());
            }
            ConnectionFile::read(path)?
        }
    };
    if let Some(server) = file.ssh() {
        return Err(Error::usage(format!("the connection file {} asks for a tunnel through {server}", file.origin))
            .hint(
                "an engine opens no SSH tunnel: start the controller without --enginessh, on a network that it reaches",
            ));
    }
    Ok(file.located(config.location.as_deref()))
}

async fn ask(config: &Config, joined: &mut Joined, request: Message) -> Result<Message> {
    let Joined { file, line, .. } = joined;
    line.send(request);
    let address = format!("{}:{}", file.host, file.registration);
    let reply = tokio::time::timeout(config.timeout, line.receive(&file.key)).await.ok().flatten();
    reply.ok_or_else(|| Error::new(format!("the controller at {address} did not answer")))?.map_err(|fault| match fault
    {
        WireError::Signature => Socket::refusal(file),
        fault => Error::new(format!("{address} did not answer as a controller: {fault}")),
    })
}

fn content<'a, T: Deserialize<'a>>(reply: &'a Message) -> Result<T> {
    reply.content().context("the controller's answer can't be read")
}

/// Reads only what every version's answer has in the same place.
fn refuse_other_versions(reply: &Message) -> Result<()> {
    #[derive(Deserialize)]
    struct Welcome {
        version: u32,
    }
    #[derive(Deserialize)]
    struct Reply {
        ename: Option<String>,
        evalue: Option<String>,
        tpukernel: Option<Welcome>,
    }
    match content(reply)? {
        Reply { ename: Some(ename), evalue, .. } if ename == INCOMPATIBLE_VERSION => {
            let why = evalue.unwrap_or(ename);
            Err(Error::of(ErrorKind::Incompatible, format!("the controller refused this engine: {why}")))
        }
        Reply { tpukernel: Some(Welcome { version }), .. } => check_version(version, "the controller", "this engine"),
        _ => Ok(()),
    }
}

/// `earlier` is the welcome of ipyparallel's controller, which can't be asked for a second time.
async fn attempt(config: &Config, registration: &Registration, earlier: Option<&RegistrationReply>) -> Result<Joined> {
    #[derive(Deserialize)]
    struct Connection {
        engines: BTreeMap<String, String>,
    }
    let file = read(config)?;
    let line = match file.is_encrypted {
        true => Line::Encrypted(Box::new(Socket::connect(&file).await?)),
        false => Line::Plain(Box::new(Plain::dealer(&file.host, file.registration, "").await?)),
    };
    let mut joined = Joined { session: Session::new(file.key.clone()), file, line, reply: Default::default() };
    if let Some(earlier) = earlier {
        let request = joined.session.message("connection_request", None, &json!({}));
        let Connection { engines } = content(&ask(config, &mut joined, request).await?)?;
        if engines.get(&earlier.id.to_string()) == Some(&registration.uuid) {
            return Ok(Joined { reply: earlier.clone(), ..joined });
        }
    }
    let request = joined.session.message("registration_request", None, registration);
    let reply = ask(config, &mut joined, request).await?;
    refuse_other_versions(&reply)?;
    joined.reply = content(&reply)?;
    if joined.reply.tpukernel.is_some() && !joined.file.is_encrypted {
        return Err(joined.file.lacks_encryption());
    }
    Ok(joined)
}

/// Fails only if a controller refuses this engine for good or has another version, or the file can never lead to one.
pub async fn join(config: &Config, registration: &Registration, earlier: Option<&RegistrationReply>) -> Result<Joined> {
    let mut pauses =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times().build();
    let (mut told, mut first_refusal) = (String::new(), None);
    // The rank may be held by our own predecessor, whose silence takes a while to show.
    let mut refused = |why: String, patience: Duration| {
        if first_refusal.get_or_insert_with(Instant::now).elapsed() < patience {
            return Ok(why);
        }
        Err(Error::new(format!("the controller refused this engine: {why}")).hint(
            "give each host its own TPUKERNEL_RANK or TPU_WORKER_ID, from 0 to one less than the number of hosts",
        ))
    };
    loop {
        let why = match attempt(config, registration, earlier).await {
            Ok(Joined { reply, .. }) if reply.status != "ok" => {
                let may_pass = reply.ename == RANK_TAKEN;
                refused(reply.evalue, if may_pass { SILENCE + Duration::from_secs(1) } else { Duration::ZERO })?
            }
            Ok(joined) => match registration.id.filter(|wanted| *wanted != joined.reply.id) {
                None => return Ok(joined),
                // ipyparallel's controller gives another id without a word, but a host's id is its rank.
                Some(wanted) => {
                    let Joined { line, session, reply, .. } = joined;
                    let leaving = session.message("unregistration_request", None, &json!({"id": reply.id}));
                    line.leave_with(leaving, config.timeout).await;
                    let patience = Duration::from_millis(reply.hb_period).saturating_mul(PINGS_TO_FREE_AN_ID);
                    refused(format!("rank {wanted} is already taken by a live engine"), patience)?
                }
            },
            Err(error) if is_hopeless(&error) || error.kind == ErrorKind::Incompatible => return Err(error),
            Err(error) => error.message,
        };
        if why != told {
            log::warn!("waiting for a controller: {why}");
            told = why;
        }
        tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
    }
}
