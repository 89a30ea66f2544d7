//! Follows one cell of the slice: its output, its prompts and the user's interrupts.
//!
//! A task of its own reads the cell's replies, since they outlast the magic that waits for them.

use std::cell::Cell;
use std::rc::Rc;

use futures::future::OptionFuture;
use tokio::sync::{OwnedRwLockReadGuard, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};
use tpukernel_base::{Error, Ranks, Result};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{CellId, Cursor, Ending, Reply, Request, Run, Task};

use crate::buffers::Buffers;
use crate::client::{Call, unexpected};
use crate::front_end::{Answer, CellEvent, InNotebook, Outcome, Stop, Surface};
use crate::invocation::Invocation;
use crate::plot::Plot;
use crate::session::{Link, OnLeaving};
use crate::settings::Settings;

/// A controller that has lost its folder has a new key, and no memory of who had variables.
const STARTED_ANEW: &str = "Warning: the slice was started anew since your last cell, so the variables from before \
    are gone, on some hosts or on all. `%pxrestart` starts every host afresh.\n";

/// A cell that finished on every target.
pub struct Finished {
    pub targets: Ranks,
    pub ending: Ending,
    /// Those of `ending.values`.
    pub buffers: Frames,
}

impl Finished {
    /// For a call in which every host gives a value. The controller hands values over once, and does not log them.
    pub fn check_answered(&self) -> Result<()> {
        let mut answered = Ranks::default();
        self.ending.values.iter().for_each(|value| answered.add(&value.ranks));
        if answered == self.targets {
            return Ok(());
        }
        Err(Error::new("the hosts' answer was lost when the connection to the controller was cut").hint("try again"))
    }
}

/// Runs code on the hosts, and waits for it unless the settings say not to.
pub async fn run_code(invocation: &Invocation, code: String, settings: &Settings, also: InNotebook) -> Outcome {
    let request = new_cell(invocation, Task::Code(code), settings);
    let mut follower = Follower::start(invocation, request, Buffers::default(), settings, also).await?;
    let accepted = follower.acceptance().await?;
    follower.link.note_code_cell(accepted.cell);
    if !settings.block {
        return Ok(Answer::Started { cell: accepted.cell, targets: accepted.targets });
    }
    follower.end(accepted).await.map(|_| Answer::Nothing {})
}

/// Runs one of the workers' own operations, such as `sync.offer`.
pub async fn call(invocation: &Invocation, task: Task, buffers: Buffers, targets: Option<String>) -> Outcome<Finished> {
    call_with(invocation, task, buffers, &Settings::on(targets)).await
}

pub async fn call_with(
    invocation: &Invocation,
    task: Task,
    buffers: Buffers,
    settings: &Settings,
) -> Outcome<Finished> {
    let request = new_cell(invocation, task, settings);
    let mut follower = Follower::start(invocation, request, buffers, settings, InNotebook::default()).await?;
    let accepted = follower.acceptance().await?;
    follower.end(accepted).await
}

/// Shows a cell from its start to its end. With no cell: the one that is running, else the last.
pub async fn replay(invocation: &Invocation, cell: Option<CellId>, settings: Settings, out: Option<String>) -> Outcome {
    let signal = if invocation.front_end.is_aside() { String::new() } else { settings.signal };
    let settings = Settings { block: true, stream: true, verbose: false, signal, ..settings };
    let request =
        Request::Follow { cell, view: settings.view(invocation.front_end.surface()), cursor: Cursor::default() };
    let also = InNotebook { out, local: None };
    let mut follower = Follower::start(invocation, request, Buffers::default(), &settings, also).await?;
    let accepted = follower.acceptance().await?;
    follower.end(accepted).await.map(|_| Answer::Nothing {})
}

fn new_cell(invocation: &Invocation, task: Task, settings: &Settings) -> Request {
    let (input, surface) = (settings.block && invocation.front_end.can_ask(), invocation.front_end.surface());
    Request::Run(Run {
        input,
        in_notebook: surface != Surface::Terminal,
        now: settings.now,
        guard: settings.guard,
        plot: settings.plot.clone(),
        ..Run::new(task, settings.targets.clone(), settings.view(surface))
    })
}

struct Accepted {
    cell: CellId,
    targets: Ranks,
    /// This notebook started it.
    is_own: bool,
}

enum News {
    Accepted(Accepted),
    Prompt { prompt: String, password: bool },
    Ended(Ending, Frames),
    Failed(Error),
}

/// Hands a cell's replies to the front end, for as long as the controller has the cell.
struct Reader {
    invocation: Invocation,
    link: Rc<Link>,
    call: Call,
    news: mpsc::UnboundedSender<News>,
    /// Set if this request started the cell.
    started: Option<OnLeaving>,
    is_verbose: bool,
    is_shown: Rc<Cell<bool>>,
    plot: Option<Rc<Plot>>,
    /// A chart is drawn while the cell runs, and not only at its end.
    is_live: bool,
    /// Nobody waits for the cell, and its chart is shown all the same.
    shows_only_plot: bool,
}

impl Reader {
    async fn run(mut self, in_notebook: InNotebook, unconfirmed: OwnedRwLockReadGuard<()>) {
        let cell = match self.acceptance(in_notebook).await {
            Ok(cell) => cell,
            Err(error) => return self.tell(News::Failed(error)),
        };
        drop(unconfirmed);
        let ended = self.plotting_until_the_end(cell).await;
        if self.started.is_some() {
            self.link.unfinished.borrow_mut().remove(&cell);
        }
        match ended {
            Ok((ending, buffers)) => {
                self.invocation.front_end.hear(CellEvent::Ended(ending.clone()));
                self.tell(News::Ended(ending, buffers));
                // Threads and children may write on, until the controller forgets the cell.
                while let Ok((ending, _)) = self.until_the_end(cell).await {
                    self.invocation.front_end.hear(CellEvent::Ended(ending));
                }
            }
            Err(error) => {
                self.invocation.front_end.hear(CellEvent::Lost { cell, error: error.clone() });
                self.tell(News::Failed(error));
            }
        }
    }

    /// The magic may have stopped listening.
    fn tell(&self, news: News) {
        let _ = self.news.send(news);
    }

    async fn acceptance(&mut self, in_notebook: InNotebook) -> Result<CellId> {
        let (cell, targets, has_plot) = loop {
            match self.call.next().await?.0 {
                Reply::Accepted { cell, targets, has_plot, .. } => break (cell, targets, has_plot),
                // The client's own notice of a cut.
                Reply::Outputs { outputs, .. } => {
                    outputs.into_iter().for_each(|output| self.invocation.front_end.show(output))
                }
                _ => return Err(unexpected()),
            }
        };
        self.plot = has_plot.then(|| Rc::new(Plot::new(self.link.found.client.clone(), cell, targets.clone())));
        self.link.unfinished.borrow_mut().extend(self.started.map(|on_leaving| (cell, on_leaving)));
        let is_own = self.link.unfinished.borrow().contains_key(&cell);
        if self.is_verbose {
            self.invocation.print(format!("Cell {cell} goes to {}\n", targets.label()));
        }
        let connection_file = self.link.found.connection_file.to_string_lossy().into();
        self.invocation.front_end.hear(CellEvent::Accepted {
            cell,
            connection_file,
            targets: targets.clone(),
            is_own,
            in_notebook,
        });
        self.tell(News::Accepted(Accepted { cell, targets, is_own }));
        Ok(cell)
    }

    async fn plotting_until_the_end(&mut self, cell: CellId) -> Result<(Ending, Frames)> {
        let Some(plot) = self.plot.clone() else { return self.until_the_end(cell).await };
        let (front_end, is_shown) = (self.invocation.front_end.clone(), self.is_shown.clone());
        let (is_live, is_always_shown) = (self.is_live, self.shows_only_plot);
        let show = |output| {
            front_end.hear(CellEvent::Outputs {
                cell,
                outputs: vec![output],
                shown: is_always_shown || is_shown.get(),
            });
        };
        let ended = tokio::select! {
            ended = self.until_the_end(cell) => ended?,
            never = plot.keep_drawing(show), if is_live => match never {},
        };
        plot.draw(true).await.into_iter().for_each(show);
        Ok(ended)
    }

    async fn until_the_end(&mut self, cell: CellId) -> Result<(Ending, Frames)> {
        loop {
            let (reply, buffers) = self.call.next().await?;
            self.invocation.front_end.has_room().await;
            self.invocation.session.widgets.catch_up().await;
            match reply {
                Reply::Outputs { outputs, .. } if !outputs.is_empty() => {
                    self.plot.iter().filter(|_| !self.shows_only_plot).for_each(|plot| plot.note(&outputs));
                    self.invocation.front_end.hear(CellEvent::Outputs { cell, outputs, shown: self.is_shown.get() });
                }
                Reply::Input { prompt, password, .. } => self.tell(News::Prompt { prompt, password }),
                Reply::Ended(ending) => {
                    self.invocation.session.widgets.flush();
                    return Ok((ending, buffers));
                }
                _ => {}
            }
        }
    }
}

/// The magic's side. If it goes before the cell's end, the rest of the output is not shown.
struct Follower<'a> {
    invocation: &'a Invocation,
    link: Rc<Link>,
    signal: &'a str,
    news: mpsc::UnboundedReceiver<News>,
    is_shown: Rc<Cell<bool>>,
    has_ended: bool,
}

impl Drop for Follower<'_> {
    fn drop(&mut self) {
        self.is_shown.set(self.has_ended);
    }
}

impl<'a> Follower<'a> {
    async fn start(
        invocation: &'a Invocation,
        request: Request,
        buffers: Buffers,
        settings: &'a Settings,
        in_notebook: InNotebook,
    ) -> Outcome<Self> {
        let link = invocation.link().await?;
        if matches!(request, Request::Run(_)) && invocation.session.note_use(&link.found) {
            invocation.warn(STARTED_ANEW);
        }
        let unconfirmed = link.unconfirmed.clone().read_owned().await;
        let on_leaving = if settings.block { OnLeaving::Withdraw } else { OnLeaving::Keep };
        let (sender, news) = mpsc::unbounded_channel();
        let is_shown = Rc::new(Cell::new(settings.block));
        let reader = Reader {
            invocation: invocation.clone(),
            link: link.clone(),
            started: matches!(request, Request::Run(_)).then_some(on_leaving),
            call: link.found.client.start_with(request, buffers),
            news: sender,
            is_verbose: settings.verbose,
            is_shown: is_shown.clone(),
            plot: None,
            is_live: settings.stream && invocation.front_end.surface() != Surface::Terminal,
            shows_only_plot: !settings.block,
        };
        spawn_local(reader.run(in_notebook, unconfirmed));
        Ok(Self { invocation, link, signal: &settings.signal, news, is_shown, has_ended: false })
    }

    /// One interrupt waits for the cell's number. A second gives up on a controller that does not answer.
    async fn acceptance(&mut self) -> Outcome<Accepted> {
        let mut interrupts = self.invocation.interrupts.clone();
        tokio::select! {
            news = self.news.recv() => match news {
                Some(News::Accepted(accepted)) => Ok(accepted),
                Some(News::Failed(error)) => Err(error.into()),
                _ => Err(unexpected().into()),
            },
            _ = interrupts.wait_for(|count| *count > 1) => {
                Err(Stop::interrupted("stopped waiting for the controller; `%pxstatus` shows whether the cell runs"))
            }
        }
    }

    async fn end(mut self, accepted: Accepted) -> Outcome<Finished> {
        let (ending, buffers) = self.wait(&accepted).await?;
        self.has_ended = true;
        if ending.error.is_some() {
            return Err(Stop::Cell(Box::new(ending)));
        }
        if *self.invocation.interrupts.borrow() > 0 {
            return Err(Stop::interrupted("the interrupt came too late: the cell had finished on every host"));
        }
        Ok(Finished { targets: accepted.targets, ending, buffers })
    }

    async fn wait(&mut self, &Accepted { cell, is_own, .. }: &Accepted) -> Outcome<(Ending, Frames)> {
        let (front_end, client) = (&self.invocation.front_end, &self.link.found.client);
        let mut interrupts = self.invocation.interrupts.clone();
        if *interrupts.borrow_and_update() > 0 {
            interrupts.mark_changed();
        }
        let mut interrupt_at: Option<Instant> = None;
        let mut unconfirmed_interrupt: Option<Call> = None;
        let mut typed: Option<oneshot::Receiver<String>> = None;
        loop {
            tokio::select! {
                news = self.news.recv() => match news.ok_or_else(unexpected)? {
                    // The controller repeats an open prompt after a cut.
                    News::Prompt { prompt, password } if front_end.can_ask() && typed.is_none() => {
                        typed = Some(front_end.ask(prompt, password));
                    }
                    News::Ended(ending, buffers) => return Ok((ending, buffers)),
                    News::Failed(error) => return Err(error.into()),
                    _ => {}
                },
                Some(text) = OptionFuture::from(typed.as_mut()) => {
                    typed = None;
                    if let Ok(text) = text {
                        let mut sent = client.start(Request::Input { cell, text }, Vec::new());
                        spawn_local(async move { sent.next().await });
                    }
                }
                Ok(()) = interrupts.changed() => {
                    if !is_own || self.signal.is_empty() || unconfirmed_interrupt.is_some() {
                        return Err(left_running(cell));
                    }
                    interrupt_at.get_or_insert(Instant::now() + front_end.interrupt_delay());
                }
                Some(()) = OptionFuture::from(interrupt_at.map(sleep_until)) => {
                    let interrupt = Request::Interrupt { cell: Some(cell), signal: Some(self.signal.into()) };
                    (interrupt_at, unconfirmed_interrupt) = (None, Some(client.start(interrupt, Vec::new())));
                }
                Some(_) = OptionFuture::from(unconfirmed_interrupt.as_mut().map(Call::next)) => {
                    unconfirmed_interrupt = None;
                }
            }
        }
    }
}

fn left_running(cell: CellId) -> Stop {
    Stop::interrupted(format!(
        "stopped waiting; the cell runs on. `%pxattach --cell {cell}` follows it, and `%pxinterrupt --cell {cell}` stops it"
    ))
}
