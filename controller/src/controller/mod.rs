//! The controller's decisions: inputs and the time come in, and whatever it does to the world goes through [`Io`].

mod engines;
mod parts;
mod requests;

use std::time::{Duration, Instant};

use tpukernel_base::Result;
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Key, Message, WireError, link, protocol};

use self::parts::Parts;
pub use self::parts::Settings;
use crate::care::Stored;
use crate::hosts::HostNews;
use crate::io::{Io, Step};
use crate::journal::{Done, Journal, Writer};
use crate::ports::Port;

/// A pause this long between steps means that the controller itself was stopped, so it proves nothing about others.
const OWN_PAUSE: Duration = Duration::from_secs(3);
const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub enum Input {
    Connected {
        port: Port,
        peer: PeerId,
        identity: bytes::Bytes,
    },
    /// Its signature has held.
    Message {
        port: Port,
        peer: PeerId,
        message: Message,
    },
    Raw {
        port: Port,
        peer: PeerId,
        frames: Frames,
    },
    Closed {
        port: Port,
        peer: PeerId,
    },
    News(HostNews),
    Log(Done),
    /// The text of `up --init`'s file, if there is one.
    InitFile(Result<Option<String>>),
    /// What an earlier controller left in `care.json`. It comes first, if at all.
    Care(Box<Stored>),
    Posted(Result<()>),
    Released(Result<()>),
}

pub struct Controller {
    parts: Parts,
    journal: Journal,
    last_tick: Instant,
}

impl Controller {
    /// Takes up where the log leaves off. Only this reads the log itself; afterwards `log` is to do the log's jobs.
    pub fn new(settings: Settings, key: Key, log: &mut Writer, now: Instant, io: &mut dyn Io) -> Self {
        let (mut parts, mut journal) = (Parts::new(settings, key, now), Journal::default());
        parts.restore(&mut Step { now, io, journal: &mut journal }, log);
        Self { parts, journal, last_tick: now }
    }

    /// Takes one input. Call `finish` after each batch of them.
    pub fn handle(&mut self, input: Input, now: Instant, io: &mut dyn Io) {
        let (parts, step) = (&mut self.parts, &mut Step { now, io, journal: &mut self.journal });
        match input {
            Input::Message { port, peer, message } => {
                if let Err(fault) = take_message(parts, step, port, peer, message) {
                    parts.throttle.warn(now, format_args!("dropped a message on the {} port: {fault}", port.name()));
                }
            }
            Input::Connected { port: Port::Registration, .. } => {}
            Input::Connected { port, peer, identity } => parts.ipyparallel.connected(port, peer, identity),
            Input::Closed { port: Port::Registration, peer } => {
                parts.hosts.connection_closed(step, peer);
                parts.disconnect_client(peer);
            }
            Input::Closed { port, peer } => parts.ipyparallel.closed(port, peer),
            Input::Raw { port, peer, frames } => {
                parts.route(step, |router, world| router.take_raw(world, port, peer, &frames))
            }
            Input::News(news) => parts.hosts.take_news(step, news),
            Input::Log(Done::Written(written)) => parts.take_written(step, written),
            Input::Log(Done::Read(page)) => parts.take_page(step, page),
            Input::InitFile(read) => parts.take_init_file(step, read),
            Input::Care(stored) => parts.look_after(step, |care, scene| care.resume(scene, *stored)),
            Input::Posted(posted) => parts.care.note_posted(posted),
            Input::Released(released) => parts.look_after(step, |care, scene| care.note_released(scene, released)),
        }
        parts.pass_events_on(step);
    }

    /// Does what is due, and sends all that need not wait for the log.
    pub fn finish(&mut self, now: Instant, io: &mut dyn Io) {
        let is_tick = now >= self.deadline();
        let (parts, step) = (&mut self.parts, &mut Step { now, io, journal: &mut self.journal });
        if is_tick {
            let pause = now - std::mem::replace(&mut self.last_tick, now);
            if pause > OWN_PAUSE {
                parts.hosts.forgive(pause, now);
                step.journal.forgive(pause, now);
            }
            parts.tick(step);
        }
        parts.advance(step);
        parts.carry(|transfers, scene| transfers.pump(step, scene));
        let is_awaited = is_tick || parts.clients.await_log() || parts.cells.awaits_log();
        for job in step.journal.take_jobs(is_awaited, now) {
            step.io.start_log_job(job);
        }
        parts.hosts.send_on_links(step);
        parts.clients.send_replies(step);
    }

    /// When `finish` must be called if no input comes.
    pub fn deadline(&self) -> Instant {
        self.last_tick + if self.parts.is_busy() { BUSY_TICK } else { IDLE_TICK }
    }

    /// Whether a client has asked the controller to exit, and the time has come.
    pub fn should_exit(&self, now: Instant) -> bool {
        self.parts.ipyparallel.exit_at().is_some_and(|time| now >= time)
    }
}

fn take_message(
    parts: &mut Parts,
    step: &mut Step,
    port: Port,
    peer: PeerId,
    message: Message,
) -> Result<(), WireError> {
    if port != Port::Registration {
        parts.replays.check(&message)?;
        if matches!(port, Port::Client(_)) {
            parts.care.note_work(step.now);
        }
        return parts.route(step, |router, world| router.take_message(world, port, peer, message));
    }
    let msg_type = message.header()?.msg_type.into_owned();
    match msg_type.as_str() {
        link::MSG_TYPE => engines::take_link_message(parts, step, peer, message),
        protocol::REQUEST => requests::take(parts, step, peer, message),
        _ => {
            parts.replays.check(&message)?;
            match msg_type.as_str() {
                "registration_request" => engines::register(parts, step, peer, &message),
                _ => parts.route(step, |router, world| router.take_query(world, peer, &msg_type, &message)),
            }
        }
    }
}
