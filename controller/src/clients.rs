//! Our own clients' connections. A reply waits until the log has what it tells of, unless the log has stalled.

use std::collections::{BTreeSet, HashMap, VecDeque};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use tpukernel_base::{Error, Result};
use tpukernel_wire::link::Stamper;
use tpukernel_wire::protocol::{self, CellId, Comm, Envelope, Owner, Reply, Request, Run, Stamp};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Key, Message, Session, WireError, to_json};

use crate::io::{Step, ticket};
use crate::journal::Mark;

/// Widgets' messages for a client that has this much unread are dropped.
const COMM_BACKLOG: usize = 256 << 20;
/// A reply of this size is announced, so that a client on a slow link does not take the wait for a cut.
const LARGE_REPLY: usize = 1 << 20;
const REMEMBERED_CALLS: usize = 256;

/// Where the replies to one request go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    pub peer: PeerId,
    pub call: u64,
}

struct Outgoing {
    call: u64,
    content: Bytes,
    buffers: Frames,
}

impl Outgoing {
    fn size(&self) -> usize {
        self.content.len() + self.buffers.iter().map(Bytes::len).sum::<usize>()
    }
}

struct Client {
    owner: Owner,
    stamper: Stamper,
    /// This run of the controller, its last cell when the connection was made, and the connection.
    epoch: String,
    held: VecDeque<(Mark, Outgoing)>,
    held_bytes: usize,
    /// The answer to all its requests, if it speaks another version.
    refusal: Option<Bytes>,
}

impl Client {
    fn send(&mut self, step: &mut Step, session: &Session, peer: PeerId, reply: Outgoing) {
        let mut send = |call, content, buffers| {
            let envelope = Envelope { call, stamp: Some(self.stamper.stamp()) };
            let message = session.encoded(protocol::REPLY, None, to_json(&envelope), content);
            step.io.send(peer, message.with_buffers(buffers).into_frames());
        };
        if reply.size() >= LARGE_REPLY {
            send(0, to_json(&Reply::Coming { bytes: reply.size() as u64 }), Vec::new());
        }
        send(reply.call, reply.content, reply.buffers);
    }
}

/// All that every version's greeting has in common.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Greeting {
    Hello { version: u32 },
}

pub struct Clients {
    session: Session,
    connected: HashMap<PeerId, Client>,
    /// Those with replies that wait for the log.
    holding: BTreeSet<PeerId>,
    /// The latest requests that must not be carried out twice, by client and call.
    carried_out: VecDeque<(String, u64)>,
}

impl Clients {
    pub fn new(key: Key) -> Self {
        let (connected, holding, carried_out) = Default::default();
        Self { session: Session::new(key), connected, holding, carried_out }
    }

    /// Names this run of the controller.
    pub fn run_id(&self) -> &str {
        &self.session.id
    }

    /// Answers the first request of a connection.
    pub fn greet(
        &mut self,
        step: &mut Step,
        caller: Caller,
        hello: &Message,
        last_cell: CellId,
    ) -> Result<(), WireError> {
        let Greeting::Hello { version } = hello.content()?;
        let reply = match protocol::check_version(version, "this client", "the controller") {
            Ok(()) => {
                let Request::Hello { client, user, .. } = hello.content()? else { return Err(WireError::Frames) };
                self.connect(caller.peer, Owner { client, user }, last_cell, None)
            }
            // Version 1 takes a refused greeting for a stranger's program, and shows only refusals of requests.
            Err(Error { message, hint, .. }) if version == 1 => {
                let refusal = json!({"refused": {"message": message, "hint": hint, "usage": false}});
                self.connect(caller.peer, Owner::default(), last_cell, Some(to_json(&refusal)))
            }
            Err(error) => Reply::Refused(error),
        };
        let envelope = to_json(&Envelope { call: caller.call, stamp: None });
        let reply = self.session.encoded(protocol::REPLY, Some(hello), envelope, to_json(&reply));
        step.io.send(caller.peer, reply.into_frames());
        Ok(())
    }

    fn connect(&mut self, peer: PeerId, owner: Owner, last_cell: CellId, refusal: Option<Bytes>) -> Reply {
        let ticket = ticket();
        let epoch = format!("{}/{last_cell}/{ticket}", self.run_id());
        let (stamper, held) = (Stamper::new(ticket), VecDeque::new());
        self.connected.insert(peer, Client { owner, stamper, epoch: epoch.clone(), held, held_bytes: 0, refusal });
        Reply::Hello { version: protocol::VERSION, ticket, epoch }
    }

    /// Says whether the peer was a client.
    pub fn disconnect(&mut self, peer: PeerId) -> bool {
        self.connected.remove(&peer).is_some()
    }

    /// Reads a request that follows a greeting. One that can't be understood is refused here.
    pub fn open(
        &mut self,
        step: &mut Step,
        caller: Caller,
        stamp: Stamp,
        message: &Message,
    ) -> Result<Option<Request>, WireError> {
        let client = self.connected.get_mut(&caller.peer).ok_or(WireError::Replay)?;
        client.stamper.check(stamp)?;
        let content = match (client.refusal.clone(), message.content()) {
            (None, Ok(request)) => return Ok(Some(request)),
            (Some(refusal), _) => refusal,
            (None, Err(fault)) => to_json(&Reply::Refused(
                Error::new(format!("the controller does not know this request: {fault}"))
                    .hint("use the same version of tpukernel on both sides"),
            )),
        };
        client.send(step, &self.session, caller.peer, Outgoing { call: caller.call, content, buffers: Vec::new() });
        Ok(None)
    }

    pub fn owner(&self, caller: Caller) -> Owner {
        self.connected.get(&caller.peer).map(|client| client.owner.clone()).unwrap_or_default()
    }

    /// The bytes that a client has yet to read.
    pub fn backlog(&self, step: &Step, peer: PeerId) -> usize {
        step.io.backlog(peer).saturating_add(self.connected.get(&peer).map_or(0, |client| client.held_bytes))
    }

    pub fn answer(&mut self, step: &mut Step, caller: Caller, answer: Result<Reply>) {
        self.reply(step, caller, &answer.unwrap_or_else(Reply::Refused), Vec::new());
    }

    pub fn reply(&mut self, step: &mut Step, caller: Caller, reply: &Reply, buffers: Frames) {
        let Some(client) = self.connected.get_mut(&caller.peer) else { return };
        let reply = Outgoing { call: caller.call, content: to_json(reply), buffers };
        client.held_bytes += reply.size();
        client.held.push_back((step.journal.end(), reply));
        self.holding.insert(caller.peer);
    }

    /// For a reply that promises nothing, so that it need not wait for the log.
    pub fn reply_at_once(&mut self, step: &mut Step, caller: Caller, reply: &Reply) {
        if let Some(client) = self.connected.get_mut(&caller.peer) {
            let reply = Outgoing { call: caller.call, content: to_json(reply), buffers: Vec::new() };
            client.send(step, &self.session, caller.peer, reply);
        }
    }

    /// Whether any reply has yet to go out.
    pub fn await_log(&self) -> bool {
        !self.holding.is_empty()
    }

    pub fn send_replies(&mut self, step: &mut Step) {
        self.holding.retain(|peer| {
            let Some(client) = self.connected.get_mut(peer) else { return false };
            while let Some((_, reply)) = client.held.pop_front_if(|(mark, _)| step.journal.lets_pass(*mark, step.now)) {
                client.held_bytes -= reply.size();
                client.send(step, &self.session, *peer, reply);
            }
            !client.held.is_empty()
        });
    }

    /// After a cut, a client sends all that had no answer again.
    pub fn was_carried_out(&self, caller: Caller) -> bool {
        self.carried_out.contains(&(self.owner(caller).client, caller.call))
    }

    pub fn note_carried_out(&mut self, caller: Caller) {
        if self.carried_out.len() == REMEMBERED_CALLS {
            self.carried_out.pop_front();
        }
        self.carried_out.push_back((self.owner(caller).client, caller.call));
    }

    /// Fails unless a cell whose request is not remembered can't have run.
    pub fn check_never_run(
        &self,
        caller: Caller,
        run: &Run,
        remembers_all_after: impl Fn(CellId) -> bool,
    ) -> Result<()> {
        let mut parts = run.epoch.split('/');
        let (controller, last_cell) = (parts.next(), parts.next().map(str::parse));
        let is_first_sending = self.connected.get(&caller.peer).is_some_and(|client| client.epoch == run.epoch);
        if controller != Some(self.run_id()) {
            Err(Error::new("the controller stopped before it confirmed the cell, and its log has no trace of it")
                .hint("it has not run unless the log could not be written; run it again"))
        } else if is_first_sending || matches!(last_cell, Some(Ok(cell)) if remembers_all_after(cell)) {
            Ok(())
        } else {
            Err(Error::new("the connection was cut before the cell was confirmed, and it may have run long ago")
                .hint("`tpukernel logs --list` lists the recent cells"))
        }
    }

    pub fn newest_of(&self, name: &str) -> Option<PeerId> {
        self.connected.iter().filter(|(_, client)| client.owner.client == name).map(|(peer, _)| *peer).max()
    }

    /// Passes a widget's message to the newest connection of the client of this name.
    pub fn pass_from_widget(&mut self, step: &mut Step, name: &str, comm: Comm, buffers: Frames) {
        if let Some(peer) = self.newest_of(name).filter(|peer| self.backlog(step, *peer) < COMM_BACKLOG) {
            self.reply(step, Caller { peer, call: 0 }, &Reply::Comm(comm), buffers);
        }
    }
}
