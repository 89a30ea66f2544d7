//! Serves ipyparallel's own controller, on the sockets that its own engine would use.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tpukernel_base::{Error, Rank, Result};
use tpukernel_wire::protocol::{Channel, Life, Up};
use tpukernel_wire::zmtp::Plain;
use tpukernel_wire::{ConnectionFile, Frames, Replays, Throttle, WireError};

use super::join::Joined;
use crate::buffers::{Buffers, Collector};
use crate::host::Host;

/// The output that may wait for the controller. Past it the worker's writes wait too, so nothing is lost.
const SPOOL: usize = 32 << 20;
/// Larger buffers reach the worker through shared memory.
const MOST_INLINE: usize = 128 << 10;
/// As in ipyparallel: the pings that may fail to come before the controller is given up.
const MISSES: u32 = 50;
const FAREWELL: Duration = Duration::from_secs(2);

/// Its engine has one ROUTER for the first three. A DEALER for each looks the same from the other side.
const CHANNELS: [(Channel, &str); 4] =
    [(Channel::Mux, "mux"), (Channel::Task, "task"), (Channel::Broadcast, "broadcast"), (Channel::Control, "control")];

struct Sockets {
    requests: Vec<(Channel, Plain)>,
    iopub: Plain,
    pong: Plain,
}

impl Sockets {
    async fn dial(file: &ConnectionFile, id: Rank, uuid: &str) -> Result<Self> {
        let mut requests = Vec::new();
        for (channel, name) in CHANNELS {
            requests.push((channel, Plain::dealer(&file.host, file.port(name, id)?, uuid).await?));
        }
        let iopub = Plain::publisher(&file.host, file.port("iopub", id)?).await?;
        Ok(Self { requests, iopub, pong: Plain::dealer(&file.host, file.port("hb_pong", id)?, uuid).await? })
    }

    fn send(&self, channel: Channel, frames: Frames) {
        match self.requests.iter().find(|(its, _)| *its == channel) {
            Some((_, dealer)) => dealer.send(frames),
            None => self.iopub.send(frames),
        }
    }
}

async fn next_request(requests: &mut [(Channel, Plain)]) -> Option<(Channel, Frames)> {
    let reads = requests.iter_mut().map(async |(channel, dealer)| Some((*channel, dealer.receive().await?)));
    reads.collect::<FuturesUnordered<_>>().next().await?
}

/// What outlives a connection.
#[derive(Default)]
pub struct IpController {
    /// That controller checks nothing that it relays.
    replays: Replays,
    warnings: Throttle,
}

impl IpController {
    /// Returns when a connection is cut or silent, or the host has left. Fails if Python has died, as ipyparallel's
    /// engine would: this controller can't restart it.
    pub async fn serve(&mut self, Joined { file, session, line, reply }: Joined, host: &mut Host) -> Result<()> {
        for name in CHANNELS.map(|(_, name)| name).into_iter().chain(["iopub", "hb_ping", "hb_pong"]) {
            file.port(name, reply.id)?;
        }
        let patience = (Duration::from_millis(reply.hb_period.min(3_600_000)) + Duration::from_millis(500)) * MISSES;
        if let Err(cause) = self.relay(&file, reply.id, patience, host).await {
            log::warn!("{}", cause.message);
            tokio::time::sleep(Duration::from_millis(200)).await;
            return Ok(());
        }
        line.leave_with(session.message("unregistration_request", None, &json!({"id": reply.id})), FAREWELL).await;
        match &host.supervisor().worker().life {
            Life::Dead(how) if !host.has_left() => Err(Error::new(format!("Python {how}"))),
            _ => Ok(()),
        }
    }

    /// Returns when the engine has no more to do, and fails when it has lost the controller.
    async fn relay(&mut self, file: &ConnectionFile, id: Rank, patience: Duration, host: &mut Host) -> Result<()> {
        let cut = || Error::new("a connection to the controller was cut");
        let mut sockets = Sockets::dial(file, id, &host.supervisor().worker().uuid).await?;
        let (mut pings, mut give_up) = (None, Instant::now() + patience);
        loop {
            for (up, frames) in host.take_reports() {
                if let Up::Relay(channel) = up {
                    sockets.send(channel, frames);
                }
            }
            if host.has_left() || matches!(host.supervisor().worker().life, Life::Dead(_)) {
                let requests = sockets.requests.into_iter().map(|(_, dealer)| dealer.close());
                let closing = futures::future::join(futures::future::join_all(requests), sockets.iopub.close());
                let _ = tokio::time::timeout(FAREWELL, closing).await;
                return Ok(());
            }
            // The first answer to a ping makes the controller announce this engine.
            if pings.is_none() && host.supervisor().worker().life == Life::Ready {
                pings = Some(Plain::subscriber(&file.host, file.port("hb_ping", id)?).await?);
            }
            let has_room = sockets.iopub.backlog() <= SPOOL;
            tokio::select! {
                Some(ping) = OptionFuture::from(pings.as_mut().map(Plain::receive)) => {
                    sockets.pong.send(ping.ok_or_else(cut)?);
                    give_up = Instant::now() + patience;
                }
                request = next_request(&mut sockets.requests) => {
                    let (channel, frames) = request.ok_or_else(cut)?;
                    if let Err(fault) = self.take(file, channel, frames, host) {
                        self.warnings.warn(Instant::now().into_std(), format_args!("dropped a request: {fault}"));
                    }
                }
                () = sockets.iopub.has_room(SPOOL), if !has_room => {}
                unasked = sockets.pong.receive() => drop(unasked.ok_or_else(cut)?),
                subscription = sockets.iopub.receive() => drop(subscription.ok_or_else(cut)?),
                () = sleep_until(give_up), if pings.is_some() => return Err(Error::new("the controller's pings stopped")),
                () = host.work(has_room) => {}
            }
        }
    }

    fn take(
        &mut self,
        file: &ConnectionFile,
        channel: Channel,
        frames: Frames,
        host: &mut Host,
    ) -> Result<(), WireError> {
        let message = file.key.open(frames)?;
        self.replays.check(&message)?;
        let buffers = if message.buffers.iter().map(Bytes::len).sum::<usize>() <= MOST_INLINE {
            Buffers::Inline(message.buffers.clone())
        } else {
            let mut collector = Collector::default();
            message.buffers.iter().enumerate().for_each(|(index, buffer)| collector.add(index, buffer));
            collector.finish(Vec::new())
        };
        host.take_request(channel, &message, buffers)
    }
}
