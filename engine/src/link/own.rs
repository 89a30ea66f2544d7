//! The resumable link to tpukernel's own controller.

use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;
use tpukernel_base::process::{self, Process};
use tpukernel_base::random_hex;
use tpukernel_wire::link::{Link, Received};
use tpukernel_wire::protocol::{self, CellId, Down, Event, HEARTBEAT, Hello, SILENCE, StepReport, Up, Welcome};
use tpukernel_wire::zmtp::Socket;
use tpukernel_wire::{Message, Session, WireError, to_json};

use crate::buffers::{Buffers, Collector};
use crate::host::Host;

/// The output that may wait for the controller. Past it the worker's writes wait too, so nothing is lost.
const SPOOL: usize = 32 << 20;
/// How long a leaving engine waits to hear that its last reports arrived.
const FAREWELL: Duration = Duration::from_secs(2);

/// Hosts beat on the clock's half seconds, so that the controller wakes once for many of them.
fn next_beat() -> Instant {
    let past_half_second = UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % 500_000;
    Instant::now() + HEARTBEAT - Duration::from_micros(past_half_second.into())
}

/// What outlives a connection.
pub struct OwnLink {
    /// Names this engine process.
    engine: String,
    link: Link,
    link_id: Option<u64>,
    is_connected: bool,
    parts: Collector,
    /// The last cell that ended, and the number of the report that says so.
    ended: Option<(CellId, u64)>,
}

impl OwnLink {
    pub fn new() -> Self {
        Self {
            engine: random_hex(8),
            link: Link::default(),
            link_id: None,
            is_connected: false,
            parts: Collector::default(),
            ended: None,
        }
    }

    pub fn has_room(&self) -> bool {
        self.link.spooled() < SPOOL
    }

    pub fn hello(&self, host: &mut Host) -> Hello {
        let unheard = self.ended.filter(|(_, number)| self.link.holds(*number)).map(|(cell, _)| cell);
        Hello {
            vitals: host.vitals(),
            version: protocol::VERSION,
            engine: self.engine.clone(),
            hostname: process::hostname(),
            process: Process::find(std::process::id()),
            pid_namespace: process::pid_namespace(),
            worker: host.supervisor().worker().clone(),
            link: self.link_id,
            received: self.link.received(),
            holding: host.supervisor().cell().or(unheard),
            busy: host.supervisor().cell().is_some(),
            last_cell: host.supervisor().last_cell(),
        }
    }

    fn resume(&mut self, welcome: &Welcome) {
        if self.link_id.replace(welcome.link) != Some(welcome.link) {
            self.link.set_received(0);
            self.parts = Collector::default();
        }
        self.link.resume(welcome.ticket, welcome.received);
    }

    pub fn spool(&mut self, host: &mut Host) {
        for (up, buffers) in host.take_reports() {
            // The guard reports four times a second, and the next connection begins with its latest state.
            if !self.is_connected && matches!(&up, Up::Steps(StepReport::State(state)) if !state.is_final) {
                continue;
            }
            let number = self.link.push(to_json(&up), buffers);
            if let Up::Report { cell, events } = up
                && matches!(events.last(), Some(Event::Done(_)))
            {
                self.ended = Some((cell, number));
            }
        }
    }

    /// Returns when the connection is cut or silent, or the host has left.
    pub async fn serve(&mut self, socket: Socket, session: &Session, welcome: &Welcome, host: &mut Host) {
        host.listen_for_others(socket.local_ip, &session.key, self.link_id != Some(welcome.link));
        self.resume(welcome);
        self.is_connected = true;
        self.exchange(socket, session, host).await;
        self.is_connected = false;
        self.link.disconnect();
        host.obey(Down::SaveAtNotice(false), Buffers::default());
    }

    async fn exchange(&mut self, mut socket: Socket, session: &Session, host: &mut Host) {
        let mut beat = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        // Counted in beats, so that our own freeze is not taken for the controller's silence.
        let mut silence = Duration::ZERO;
        let mut leave_by = None;
        loop {
            self.spool(host);
            while let Some(message) = self.link.poll(session) {
                socket.send(message);
            }
            if host.has_left()
                && (self.link.spooled() == 0 || Instant::now() > *leave_by.get_or_insert(Instant::now() + FAREWELL))
            {
                return;
            }
            tokio::select! {
                biased;
                () = &mut beat => {
                    beat.as_mut().reset(next_beat());
                    if silence > SILENCE {
                        return;
                    }
                    silence += HEARTBEAT;
                    if let Some(message) = self.link.heartbeat(session, to_json(&Up::Vitals(host.vitals()))) {
                        socket.send(message);
                    }
                }
                message = socket.receive() => {
                    let warn = |fault: &_| log::warn!("closed the connection to the controller: {fault}");
                    let Ok(Some(message)) = message.inspect_err(warn) else { return };
                    match self.receive(message, host) {
                        Ok(()) => silence = Duration::ZERO,
                        Err(fault) => log::warn!("dropped a message from the controller: {fault}"),
                    }
                }
                () = host.work(self.has_room()) => {}
            }
        }
    }

    fn receive(&mut self, message: Message, host: &mut Host) -> Result<(), WireError> {
        let before = self.link.received();
        match self.link.receive(message)? {
            Received::Nothing => {}
            Received::Part { buffer, bytes } => self.parts.add(buffer, &bytes),
            // Heartbeats come between the parts of an item, and say nothing.
            Received::Item(_) if self.link.received() == before => {}
            Received::Item(mut message) => {
                let buffers = std::mem::take(&mut self.parts).finish(std::mem::take(&mut message.buffers));
                host.obey(message.content()?, buffers);
            }
        }
        Ok(())
    }
}
