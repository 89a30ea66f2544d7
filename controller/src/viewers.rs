//! The clients that follow cells. One that reads slowly gets fewer updates, never a longer queue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tpukernel_base::{Ranks, random_hex};
use tpukernel_fold::{Foldings, Moment, Notebook};
use tpukernel_wire::protocol::{CellId, Cursor, Ending, Event, Output, Reply, Report, Stream, View};
use tpukernel_wire::zmtp::PeerId;

use crate::cells::{Cell, Cells, describe_failures};
use crate::clients::{Caller, Clients};
use crate::hosts::Hosts;
use crate::io::Step;

/// A client with this much unread gets no more until it has caught up. The events view fills the gap from the log.
const NOTEBOOK_BACKLOG: usize = 1 << 20;
const EVENTS_BACKLOG: usize = 16 << 20;
const STRAGGLERS_AFTER: Duration = Duration::from_secs(2);
const SHOWN_BUT_NOT_LOGGED: &str = "Warning: the controller stopped before its log had all that was shown here, so \
     some of the next lines may be missing or repeated. `tpukernel logs` prints the cell's output in order.";
const KERNEL_IS_BUSY: &str = "While this kernel waits, run magics such as `%pxstack` in a \"TPU slice\" console, or \
     `tpukernel stack` in a terminal.";

/// A client's request to follow a cell.
pub struct Follower {
    pub caller: Caller,
    pub view: View,
    pub cursor: Cursor,
}

/// The parts that viewers look at and speak through.
pub struct Scene<'a> {
    pub cells: &'a mut Cells,
    pub hosts: &'a Hosts,
    pub clients: &'a mut Clients,
}

struct NotebookViewer {
    notebook: Notebook,
    stragglers_after: Option<Duration>,
    blocks_kernel: bool,
}

impl NotebookViewer {
    fn update(&mut self, cell: &Cell, foldings: &mut Foldings, lost: &Ranks, now: Instant) -> Option<Reply> {
        let (had_ended, ended) = (self.notebook.cursor.ended, cell.ending().is_some());
        let advice = self.blocks_kernel.then(|| KERNEL_IS_BUSY.to_owned());
        let status = cell.progress(lost, self.stragglers_after, now).map(|progress| {
            let lines = describe_failures(&cell.failures).into_iter().chain([progress]).chain(advice.clone());
            lines.collect::<Vec<_>>().join("\n")
        });
        let moment =
            Moment { cell: cell.id, output: &cell.output, late: &cell.late, notices: &cell.notices, status, ended };
        let mut outputs = self.notebook.render(&moment, foldings, now);
        if let Some(advice) = advice.filter(|_| cell.is_queued() && !outputs.is_empty()) {
            outputs.push(Output::Stream { name: Stream::Stderr, text: advice + "\n" });
        }
        // The client marks its own cursor when `Ended` comes, in case a cut falls between the two replies.
        let cursor = Cursor { ended: had_ended, ..self.notebook.cursor.clone() };
        (!outputs.is_empty()).then_some(Reply::Outputs { outputs, cursor })
    }
}

struct EventsViewer {
    cursor: Cursor,
    progress: Option<String>,
}

impl EventsViewer {
    fn reply(&self, reports: Vec<Report>, notices: Vec<String>) -> Reply {
        Reply::Events { reports, notices, progress: self.progress.clone(), cursor: self.cursor.clone() }
    }

    fn update(&mut self, cell: &Cell, lost: &Ranks, backlog: usize, now: Instant) -> Option<Reply> {
        let notices: Vec<String> = cell.notices.iter().skip(self.cursor.notices).cloned().collect();
        let progress = cell.progress(lost, Some(STRAGGLERS_AFTER), now);
        // A client that has missed reports must hear of them even if the cell now falls silent.
        let has_missed = self.cursor.settled as u64 != cell.reports && backlog < EVENTS_BACKLOG;
        let has_changed = has_missed || !notices.is_empty() || progress != self.progress;
        if has_changed {
            self.cursor.settled = cell.reports as usize;
        }
        (self.cursor.notices, self.progress) = (cell.notices.len(), progress);
        let update = has_changed.then(|| self.reply(Vec::new(), notices));
        self.cursor.ended = cell.ending().is_some();
        update
    }
}

enum Viewer {
    Notebook(NotebookViewer),
    Events(EventsViewer),
}

/// Those who follow one cell.
#[derive(Default)]
struct Audience {
    viewers: Vec<(Caller, Viewer)>,
    foldings: Foldings,
}

#[derive(Default)]
pub struct Viewers {
    by_cell: BTreeMap<CellId, Audience>,
    /// The cells with a viewer that was not ready for the last update.
    behind: BTreeSet<CellId>,
}

impl Viewers {
    pub fn are_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    pub fn remove_peer(&mut self, peer: PeerId) {
        self.by_cell.retain(|_, Audience { viewers, .. }| {
            viewers.retain(|(caller, _)| caller.peer != peer);
            !viewers.is_empty()
        });
    }

    /// Starts showing a cell that is in memory.
    pub fn add(&mut self, step: &mut Step, scene: &mut Scene, id: CellId, follower: Follower) {
        let (Some(cell), Follower { caller, view, mut cursor }) = (scene.cells.get(id), follower) else { return };
        let (owner, has_plot) = (cell.submission.owner(), !cell.submission.plot.is_empty());
        let accepted = Reply::Accepted { cell: id, targets: cell.targets().clone(), owner, has_plot };
        scene.clients.reply(step, caller, &accepted, Vec::new());
        if let Some((prompt, password)) = cell.prompt.clone() {
            scene.clients.reply(step, caller, &Reply::Input { cell: id, prompt, password }, Vec::new());
        }
        cursor.request.clear();
        let viewer = match view {
            View::Notebook(view) => {
                if cursor.name.is_empty() {
                    cursor.name = random_hex(6);
                }
                let stragglers_after = view.progress_after_ms.map(Duration::from_millis);
                let (notebook, blocks_kernel) = (Notebook::new(view, cursor), view.blocks_kernel);
                Viewer::Notebook(NotebookViewer { notebook, stragglers_after, blocks_kernel })
            }
            View::Events => {
                // Reports that an earlier controller showed and never logged come again, perhaps in another order.
                let earlier_run = std::mem::replace(&mut cursor.name, scene.clients.run_id().into()) != cursor.name;
                let logged = scene.cells.index().get(id).map_or(u64::MAX, |indexed| indexed.replayed_reports);
                let viewer = EventsViewer { cursor, progress: None };
                if earlier_run && viewer.cursor.settled as u64 > logged {
                    let warning = viewer.reply(Vec::new(), vec![SHOWN_BUT_NOT_LOGGED.into()]);
                    scene.clients.reply(step, caller, &warning, Vec::new());
                }
                Viewer::Events(viewer)
            }
        };
        self.by_cell.entry(id).or_default().viewers.push((caller, viewer));
        self.show(step, scene, id);
    }

    /// Files a cell that has ended, and tells the viewers of those that leave memory for it that no more will come.
    pub fn retire(&mut self, step: &mut Step, scene: &mut Scene, id: CellId) {
        for dropped in scene.cells.retire(id) {
            for (caller, _) in self.by_cell.remove(&dropped).unwrap_or_default().viewers {
                scene.clients.reply(step, caller, &Reply::Done {}, Vec::new());
            }
        }
    }

    pub fn pass_report_on(&mut self, step: &mut Step, scene: &mut Scene, id: CellId, report: &Report) {
        let prompt = report.events.iter().find_map(|event| match event {
            Event::Input { prompt, password } => {
                Some(Reply::Input { cell: id, prompt: prompt.clone(), password: *password })
            }
            _ => None,
        });
        for (caller, viewer) in self.by_cell.get_mut(&id).into_iter().flat_map(|audience| &mut audience.viewers) {
            if let Viewer::Events(viewer) = viewer
                && scene.clients.backlog(step, caller.peer) < EVENTS_BACKLOG
            {
                viewer.cursor.settled = report.index as usize + 1;
                scene.clients.reply(step, *caller, &viewer.reply(vec![report.clone()], Vec::new()), Vec::new());
            }
        }
        if let Some(prompt) = prompt {
            // What the cell printed before it asked must be on the screen.
            self.update(step, scene, id, true);
            for (caller, _) in self.by_cell.get(&id).into_iter().flat_map(|audience| &audience.viewers) {
                scene.clients.reply(step, *caller, &prompt, Vec::new());
            }
        }
    }

    pub fn tick(&mut self, step: &mut Step, scene: &mut Scene) {
        let mut cells = scene.cells.take_changed();
        cells.append(&mut self.behind);
        cells.extend(scene.cells.running().map(|cell| cell.id));
        for id in cells {
            self.show(step, scene, id);
        }
    }

    /// Brings a cell's viewers up to date, as far as each is due.
    pub fn show(&mut self, step: &mut Step, scene: &mut Scene, id: CellId) {
        self.update(step, scene, id, false);
    }

    fn update(&mut self, step: &mut Step, Scene { cells, hosts, clients }: &mut Scene, id: CellId, urgent: bool) {
        let Some(Audience { viewers, foldings }) = self.by_cell.get_mut(&id) else { return };
        let (now, (values, buffers)) = (step.now, cells.take_values(id));
        let Some(cell) = cells.get(id) else { return };
        let is_lost = |rank: &u32| hosts.get(*rank).is_some_and(|host| host.seems_lost(now));
        let lost: Ranks = cell.pending.iter().copied().filter(is_lost).collect();
        for (caller, viewer) in viewers {
            let backlog = clients.backlog(step, caller.peer);
            let (had_ended, update) = match viewer {
                Viewer::Events(viewer) => (viewer.cursor.ended, viewer.update(cell, &lost, backlog, now)),
                Viewer::Notebook(viewer) => {
                    let had_ended = viewer.notebook.cursor.ended;
                    let keeps_up = viewer.notebook.is_due(now) && backlog < NOTEBOOK_BACKLOG;
                    if urgent {
                        viewer.notebook.hurry();
                    } else if !keeps_up && (had_ended || cell.ending().is_none()) {
                        self.behind.insert(id);
                        continue;
                    }
                    let update = viewer.update(cell, foldings, &lost, now);
                    self.behind.extend(viewer.notebook.is_behind().then_some(id));
                    (had_ended, update)
                }
            };
            if let Some(update) = update {
                clients.reply(step, *caller, &update, Vec::new());
            }
            if let Some(ending) = cell.ending().filter(|_| !had_ended) {
                let ending = Ending { values: values.clone(), ..ending.clone() };
                clients.reply(step, *caller, &Reply::Ended(ending), buffers.clone());
            }
        }
        if cell.ending().is_some() && !self.behind.contains(&id) {
            foldings.shrink();
        }
    }
}
