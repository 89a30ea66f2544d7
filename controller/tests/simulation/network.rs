//! Connections as TCP has them: in order, late at will, and cut with any tail lost and each end told in its own time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use tpukernel_base::process::Process;
use tpukernel_controller::journal::Job;
use tpukernel_controller::{Errand, Input, Io, Port};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Message};

use crate::dice::Dice;
use crate::disk::Disk;

pub const INIT: &str = "init";

struct Connection {
    up: VecDeque<Message>,
    down: VecDeque<Message>,
    stalled_until: Instant,
    /// When the controller and the peer learn that it was cut.
    cut: Option<(Instant, Instant)>,
    controller_has_closed: bool,
}

pub struct Network {
    pub now: Instant,
    pub disk: Disk,
    start: Instant,
    has_init: bool,
    reads_init: bool,
    connections: BTreeMap<PeerId, Connection>,
    opened: u64,
    /// What the controller has sent in a step that it has not finished. A crash takes it along.
    staged: Vec<(PeerId, Frames)>,
}

impl Network {
    pub fn new(now: Instant, has_init: bool) -> Self {
        let disk = Disk { frozen_until: now, jobs: VecDeque::new() };
        Self {
            now,
            disk,
            start: now,
            has_init,
            reads_init: false,
            connections: BTreeMap::new(),
            opened: 0,
            staged: Vec::new(),
        }
    }

    pub fn dial(&mut self) -> PeerId {
        self.opened += 1;
        let (up, down) = Default::default();
        let connection = Connection { up, down, stalled_until: self.now, cut: None, controller_has_closed: false };
        self.connections.insert(PeerId(self.opened), connection);
        PeerId(self.opened)
    }

    fn get(&mut self, peer: PeerId) -> &mut Connection {
        self.connections.get_mut(&peer).unwrap()
    }

    pub fn send_up(&mut self, peer: PeerId, message: Message) {
        let connection = self.get(peer);
        connection.up.extend(connection.cut.is_none().then_some(message));
    }

    /// Some of what waits for a peer.
    pub fn arrivals(&mut self, peer: PeerId, dice: &mut Dice) -> Vec<Message> {
        let now = self.now;
        let connection = self.get(peer);
        let count = if now < connection.stalled_until { 0 } else { arriving(connection.down.len(), dice) };
        connection.down.drain(..count).collect()
    }

    pub fn seems_cut(&self, peer: PeerId) -> bool {
        self.connections[&peer].cut.is_some_and(|(_, told)| self.now >= told)
    }

    pub fn is_quiet(&self, peer: PeerId) -> bool {
        let connection = &self.connections[&peer];
        connection.cut.is_none() && self.now >= connection.stalled_until
    }

    pub fn stall(&mut self, peer: PeerId, until: Instant) {
        self.get(peer).stalled_until = until;
    }

    pub fn cut(&mut self, peer: PeerId, dice: &mut Dice) {
        let told = (self.now + dice.millis(&[0, 0, 300, 20_000]), self.now + dice.millis(&[0, 0, 300, 9000]));
        let connection = self.get(peer);
        connection.up.truncate(dice.below(connection.up.len() + 1));
        connection.down.truncate(dice.below(connection.down.len() + 1));
        connection.cut.get_or_insert(told);
    }

    pub fn lose_the_controller(&mut self, dice: &mut Dice) {
        self.staged.clear();
        self.disk.jobs.clear();
        self.reads_init = false;
        for peer in self.connections.keys().copied().collect::<Vec<_>>() {
            self.cut(peer, dice);
            self.get(peer).controller_has_closed = true;
        }
    }

    pub fn inputs(&mut self, dice: &mut Dice) -> Vec<Input> {
        let (port, mut inputs) = (Port::Registration, Vec::new());
        for (&peer, connection) in &mut self.connections {
            if connection.controller_has_closed || self.now < connection.stalled_until {
                continue;
            }
            let count = arriving(connection.up.len(), dice);
            inputs.extend(connection.up.drain(..count).map(|message| Input::Message { port, peer, message }));
            if connection.cut.is_some_and(|(told, _)| self.now >= told) {
                connection.controller_has_closed = true;
                inputs.push(Input::Closed { port, peer });
            }
        }
        inputs
    }

    pub fn init_file(&mut self) -> Option<Input> {
        let is_read = self.now >= self.disk.frozen_until && std::mem::take(&mut self.reads_init);
        is_read.then(|| Input::InitFile(Ok(self.has_init.then(|| INIT.into()))))
    }

    pub fn release(&mut self) {
        for (peer, frames) in std::mem::take(&mut self.staged) {
            let connection = self.get(peer);
            connection.down.extend(connection.cut.is_none().then(|| Message::from_frames(frames).unwrap()));
        }
    }
}

fn arriving(waiting: usize, dice: &mut Dice) -> usize {
    if waiting > 0 && dice.one_in(3) { dice.below(waiting) } else { waiting }
}

impl Io for Network {
    fn send(&mut self, peer: PeerId, frames: Frames) {
        self.staged.push((peer, frames));
    }

    fn close(&mut self, peer: PeerId) {
        let now = self.now;
        let connection = self.get(peer);
        connection.controller_has_closed = true;
        connection.cut.get_or_insert((now, now.max(connection.stalled_until)));
    }

    fn backlog(&self, peer: PeerId) -> usize {
        if self.now < self.connections[&peer].stalled_until { usize::MAX } else { 0 }
    }

    fn start_log_job(&mut self, job: Job) {
        self.disk.jobs.push_back((self.now, job));
    }

    fn start_errand(&mut self, errand: Errand) {
        panic!("{errand:?}, though nobody has asked that the slice be looked after");
    }

    fn start_reading_init_file(&mut self) {
        self.reads_init = true;
    }

    fn unix_time(&self) -> u64 {
        (self.now - self.start).as_secs()
    }

    fn has_ended(&self, _: &Process, _: &str) -> bool {
        false
    }
}
