//! Large buffers of running calls. The controller streams them to one host, and tells the others whom to take them from.

mod chain;
mod window;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tpukernel_base::{Rank, text};
use tpukernel_wire::protocol::{Bulk, CellId, Down, Order, Reply};
use tpukernel_wire::zmtp::PeerId;

use self::chain::{Chain, Source};
use self::window::Window;
use crate::cells::Cells;
use crate::clients::{Caller, Clients};
use crate::hosts::Hosts;
use crate::io::Step;

/// What is held of one push, and of all together. The first fills 1 Gbit/s from a laptop 100 ms away.
const WINDOW: u64 = 16 << 20;
const ALL_WINDOWS: u64 = 64 << 20;
const LEAST_ASKED: u64 = 1 << 20;
/// What may wait on a host's link.
const SPOOLED: usize = 4 << 20;
/// A client tries to reconnect for a little less.
const CLIENT_PATIENCE: Duration = Duration::from_secs(75);
/// At a boundary, training waits too.
const PATIENCE_INSIDE: Duration = Duration::from_secs(10);
const PROGRESS_AFTER: Duration = Duration::from_secs(2);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// For so long, a host that could reach no other is not asked to try again.
const STRAIGHT_FOR: Duration = Duration::from_mins(10);

pub struct Scene<'a> {
    pub hosts: &'a mut Hosts,
    pub cells: &'a mut Cells,
    pub clients: &'a mut Clients,
}

#[derive(Debug)]
struct Transfer {
    cell: CellId,
    request: String,
    client: String,
    total: u64,
    chain: Chain,
    window: Window,
    /// For each host that takes it from the controller, how much is on its link.
    sent: BTreeMap<Rank, u64>,
    /// The connection on which the client was last asked, and when it last gave what was wanted.
    peer: Option<PeerId>,
    heard: Instant,
    patience: Duration,
    began: Instant,
    described: Instant,
    has_told_of_straight: bool,
}

#[derive(Debug, Default)]
pub struct Transfers {
    open: BTreeMap<CellId, Transfer>,
    /// Since when.
    cut_off: BTreeMap<Rank, Instant>,
}

impl Transfer {
    fn route(&mut self, scene: &mut Scene, now: Instant) {
        let relay = |hosts: &Hosts, rank| hosts.get(rank).and_then(|host| host.relay());
        for (rank, source) in self.chain.advance(now, |rank| relay(scene.hosts, rank).is_some()) {
            let address = if let Source::Host(from) = source { relay(scene.hosts, from) } else { None };
            match address {
                Some(_) => drop(self.sent.remove(&rank)),
                None => _ = self.sent.entry(rank).or_insert(self.chain.bytes_of(rank)),
            }
            scene.hosts.send(rank, &Down::Source { cell: self.cell, address }, Vec::new());
        }
    }

    fn pump(&mut self, step: &mut Step, scene: &mut Scene, window: u64) {
        let mut least = None;
        for (rank, sent) in &mut self.sent {
            let has_room = |hosts: &Hosts| hosts.get(*rank).is_some_and(|host| host.spooled() < SPOOLED);
            while let Some(piece) = self.window.from(*sent).filter(|_| has_room(scene.hosts)) {
                let offset = *sent;
                *sent += piece.len() as u64;
                scene.hosts.send(*rank, &Down::Piece { cell: self.cell, offset }, vec![piece]);
            }
            self.chain.note_spooled(*rank, *sent);
            let is_here = scene.hosts.get(*rank).is_some_and(|host| !host.seems_lost(step.now) && !host.is_gone());
            least = least.into_iter().chain((is_here && *sent < self.total).then_some(*sent)).min();
        }
        let peer = scene.clients.newest_of(&self.client);
        if std::mem::replace(&mut self.peer, peer) != peer {
            self.window.ask_anew();
        }
        if least.is_none() || !self.window.is_waiting() {
            self.heard = step.now;
        }
        let Some((least, peer)) = least.zip(peer) else { return };
        let until = self.total.min(least + window);
        if let Some((offset, length, anew)) =
            self.window.move_to(least, until, if until < self.total { LEAST_ASKED } else { 0 })
        {
            let wanted = Reply::Wanted { request: self.request.clone(), cell: self.cell, offset, length, anew };
            scene.clients.reply_at_once(step, Caller { peer, call: 0 }, &wanted);
        }
    }

    fn describe(&mut self, step: &mut Step, cells: &mut Cells) {
        let (lasted, bytes) = (step.now - self.began, self.chain.least());
        if lasted < PROGRESS_AFTER || (step.now < self.described + PROGRESS_EVERY && bytes < self.total) {
            return;
        }
        self.described = step.now;
        let rate = bytes as f64 / lasted.as_secs_f64();
        cells.describe_transfer(
            self.cell,
            (bytes < self.total).then(|| format!("Sent {}", text::transfer(bytes, self.total, rate))),
        );
    }
}

impl Transfers {
    /// Call it once the order is on the hosts' links.
    pub fn start(&mut self, step: &mut Step, scene: &mut Scene, order: &Order, Bulk { sizes, .. }: &Bulk) {
        let Some(cell) = scene.cells.get(order.cell) else { return };
        let (now, total, targets) = (step.now, sizes.iter().sum(), cell.targets().clone());
        self.cut_off.retain(|_, since| now < *since + STRAIGHT_FOR);
        let mut transfer = Transfer {
            cell: cell.id,
            request: order.request.clone(),
            client: cell.submission.client.clone(),
            total,
            chain: Chain::new(&targets, &self.cut_off.keys().copied().collect(), total, now),
            window: Window::default(),
            sent: BTreeMap::new(),
            peer: None,
            heard: now,
            patience: if cell.inside.is_some() { PATIENCE_INSIDE } else { CLIENT_PATIENCE },
            began: now,
            described: now,
            has_told_of_straight: false,
        };
        transfer.route(scene, now);
        // A host offers one push at a time, so these are no source for the slower hosts of an earlier one.
        for earlier in self.open.values_mut() {
            earlier.chain.retain(|rank, has_all| !(has_all && targets.contains(rank)));
            earlier.route(scene, now);
        }
        self.open.insert(transfer.cell, transfer);
    }

    pub fn take_piece(&mut self, scene: &mut Scene, cell: CellId, offset: u64, piece: Option<Bytes>, now: Instant) {
        let Some(transfer) = self.open.get_mut(&cell) else { return };
        let Some(piece) = piece else { return self.end(scene, cell, "its sender stopped") };
        if transfer.window.take(offset, piece) {
            // A client's other pushes may wait behind this one.
            let client = transfer.client.clone();
            self.open.values_mut().filter(|each| each.client == client).for_each(|each| each.heard = now);
        }
    }

    /// Its client is leaving. It goes on for as long as nothing more is needed from there.
    pub fn desert(&mut self, cell: CellId) {
        if let Some(transfer) = self.open.get_mut(&cell) {
            transfer.patience = PROGRESS_EVERY;
        }
    }

    pub fn take_report(
        &mut self,
        scene: &mut Scene,
        rank: Rank,
        cell: CellId,
        bytes: u64,
        failed: Option<SocketAddr>,
        now: Instant,
    ) {
        let Some(transfer) = self.open.get_mut(&cell) else { return };
        transfer.chain.note_bytes(rank, bytes);
        let source = transfer.chain.source_of(rank).and_then(|source| scene.hosts.get(source)?.relay());
        if failed.is_some() && failed == source {
            transfer.chain.note_failure(rank);
            transfer.route(scene, now);
        }
    }

    /// Lets the hosts free it. Those that lack some fail, and say why.
    pub fn end(&mut self, scene: &mut Scene, cell: CellId, why: &str) {
        if self.open.remove(&cell).is_some() {
            scene.cells.describe_transfer(cell, None);
            for rank in scene.cells.get(cell).into_iter().flat_map(|cell| cell.targets().iter()) {
                scene.hosts.send(rank, &Down::EndBulk { cell, why: why.into() }, Vec::new());
            }
        }
    }

    /// The hosts can't stop a cell while they wait, at its boundary, for the bytes of another.
    pub fn end_inside(&mut self, scene: &mut Scene, outer: CellId) {
        let is_inside =
            |id: &CellId| scene.cells.get(*id).and_then(|cell| cell.inside).is_some_and(|it| it.cell == outer);
        for cell in Vec::from_iter(self.open.keys().copied().filter(is_inside)) {
            self.end(scene, cell, "the running cell was interrupted");
        }
    }

    /// Moves the bytes on. Call it after every batch of inputs.
    pub fn pump(&mut self, step: &mut Step, scene: &mut Scene) {
        let window = (ALL_WINDOWS / self.open.len().max(1) as u64).clamp(2 * LEAST_ASKED, WINDOW);
        self.open.values_mut().for_each(|transfer| transfer.pump(step, scene, window));
    }

    pub fn tick(&mut self, step: &mut Step, scene: &mut Scene) {
        let (now, mut deserted) = (step.now, Vec::new());
        for (id, transfer) in &mut self.open {
            let Some(cell) = scene.cells.get(*id) else { continue };
            let is_there = |rank| scene.hosts.get(rank).is_some_and(|host| host.relay().is_some() && !host.is_gone());
            transfer.chain.retain(|rank, has_all| cell.pending.contains(&rank) || (has_all && is_there(rank)));
            transfer.sent.retain(|rank, _| cell.pending.contains(rank));
            transfer.route(scene, now);
            transfer.describe(step, scene.cells);
            let straight = transfer.chain.straight();
            straight.iter().for_each(|rank| _ = self.cut_off.entry(rank).or_insert(now));
            if !straight.is_empty()
                && now >= transfer.began + PROGRESS_AFTER
                && !std::mem::replace(&mut transfer.has_told_of_straight, true)
            {
                let warning = format!(
                    "{} could fetch from no other host, so the controller sends each a copy, which is slower. \
                     `tpukernel preflight` checks the way between hosts.",
                    straight.named()
                );
                scene.cells.warn(step, *id, &warning);
            }
            deserted.extend((now >= transfer.heard + transfer.patience).then_some(*id));
        }
        deserted.into_iter().for_each(|cell| self.end(scene, cell, "its sender went away"));
    }
}
