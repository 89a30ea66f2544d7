//! One thing that Python has asked for.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use serde::Serialize;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_local};
use tpukernel_base::{Error, Ranks};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{self, Json, Output};

use super::channel::Sender;
use super::messages::{Event, Memory, Start, Work};
use super::uploads::Uploads;
use crate::front_end::{Answer, CellEvent, FrontEnd, Outcome, Surface};
use crate::invocation::Invocation;
use crate::session::{Choice, NOBODY_IS_FREE, Session};
use crate::settings::Settings;
use crate::{flags, follow, magics};

type AwaitedInput = Rc<RefCell<Option<oneshot::Sender<String>>>>;

/// The front end of one job.
struct Python {
    job: u64,
    sender: Sender,
    can_ask: bool,
    surface: Surface,
    awaited_input: AwaitedInput,
}

impl Python {
    fn send(&self, event: &Event) {
        self.sender.send(self.job, event, Vec::new());
    }
}

impl FrontEnd for Python {
    fn surface(&self) -> Surface {
        self.surface
    }

    fn show(&self, output: Output) {
        self.send(&Event::Show(output));
    }

    fn page(&self, data: Json) {
        self.send(&Event::Page(data));
    }

    fn can_ask(&self) -> bool {
        self.can_ask
    }

    fn ask(&self, prompt: String, password: bool) -> oneshot::Receiver<String> {
        let (sender, typed) = oneshot::channel();
        self.awaited_input.replace(Some(sender));
        self.send(&Event::Ask { prompt, password });
        typed
    }

    fn hear(&self, event: CellEvent) {
        self.send(&Event::Cell(event));
    }

    fn has_room(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(self.sender.has_room())
    }

    /// Python holds an interrupt back itself, since only it can see that its kernel is being shut down.
    fn interrupt_delay(&self) -> Duration {
        Duration::ZERO
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.send(&Event::Closed {});
    }
}

/// Dropping it stops the waiting, and leaves its cell alone.
pub struct Job {
    task: JoinHandle<()>,
    interrupts: watch::Sender<usize>,
    pub uploads: Arc<Uploads>,
    awaited_input: AwaitedInput,
}

impl Job {
    pub fn start(
        number: u64,
        Start { work, folder, can_ask, surface }: Start,
        buffers: Frames,
        session: &Rc<Session>,
        sender: &Sender,
    ) -> Self {
        let (interrupts, awaited_input) = (watch::Sender::new(0), AwaitedInput::default());
        let invocation = Invocation {
            session: session.clone(),
            front_end: Rc::new(Python {
                job: number,
                sender: sender.clone(),
                can_ask,
                surface,
                awaited_input: awaited_input.clone(),
            }),
            interrupts: interrupts.subscribe(),
            folder,
            is_method: matches!(work, Work::Method { .. }),
        };
        let (sender, uploads) = (sender.clone(), Uploads::new(number, sender.clone()));
        let own = uploads.clone();
        let task = spawn_local(async move {
            let before = memory_of(&invocation.session);
            let (outcome, buffers) = match carry_out(&invocation, work, buffers, &own).await {
                Ok((answer, buffers)) => (Ok(answer), buffers),
                Err(stop) => (Err(stop), Vec::new()),
            };
            let memory = Some(memory_of(&invocation.session)).filter(|memory| *memory != before);
            sender.send(number, &Event::Done { outcome, memory, has_slice: invocation.session.has_slice() }, buffers);
        });
        Self { task, interrupts, awaited_input, uploads }
    }

    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    pub fn interrupt(&self) {
        self.interrupts.send_modify(|count| *count += 1);
    }

    pub fn take_input(&self, text: String) {
        if let Some(asker) = self.awaited_input.take() {
            // The cell may have ended meanwhile.
            let _ = asker.send(text);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.task.abort();
        self.uploads.close();
    }
}

fn memory_of(session: &Session) -> Memory {
    Memory { settings: session.settings.borrow().clone(), choice: session.choice.borrow().clone() }
}

#[derive(Serialize)]
struct CallResult {
    targets: Ranks,
    values: Vec<protocol::Value>,
}

fn value(value: &impl Serialize) -> Answer {
    Answer::Value(Json::of(value))
}

/// Gives the answer and its buffers.
async fn carry_out(
    invocation: &Invocation,
    work: Work,
    buffers: Frames,
    uploads: &Arc<Uploads>,
) -> Outcome<(Answer, Frames)> {
    let session = &invocation.session;
    let answer = match work {
        Work::Describe {} => value(&magics::describe_all()),
        Work::Choose(choice) => {
            let found = &invocation.searching(session.choose(choice)).await?.found;
            value(&Choice { name: found.name.clone(), connection_file: Some(found.connection_file.clone()) })
        }
        Work::Magic { name, line, body } if name == "%%px" && line.is_empty() => {
            magics::run_plain_cell(invocation, body).await?
        }
        Work::Magic { name, line, body } => magics::parse_line(&name, &line)?.run(invocation, body).await?,
        Work::Method { name, arguments, body } => magics::parse_call(&name, &arguments)?.run(invocation, body).await?,
        Work::Call { task, targets, sizes, is_answered, now } => {
            let settings = Settings { now, ..Settings::on(targets) };
            let finished = follow::call_with(invocation, task, uploads.buffers(sizes).await?, &settings).await;
            uploads.check_unchanged()?;
            let finished = finished?;
            if is_answered {
                finished.check_answered()?;
            }
            let result = CallResult { targets: finished.targets, values: finished.ending.values };
            return Ok((value(&result), finished.buffers));
        }
        Work::Query { magic, line, query } => {
            // A line that is still being typed may not be right yet.
            let targets = magics::parse_line(&magic, &line).map_or(None, |parsed| parsed.targets);
            match invocation.unless_interrupted(session.query(targets, query)).await? {
                Some(answer) => Answer::Value(answer),
                None => Answer::text(NOBODY_IS_FREE),
            }
        }
        Work::Signal { connection_file, cell, signal } => {
            let signal = flags::signal(&signal).map_err(|why| Error::usage(format!("can't send `{signal}`: {why}")))?;
            let mut links = session.links().into_iter();
            let link = links.rfind(|link| link.found.connection_file.to_string_lossy() == connection_file);
            let link = link.ok_or_else(|| {
                Error::new(format!("this Python does not follow cell {cell}")).hint("`Slice.interrupt` stops any cell")
            })?;
            let request = protocol::Request::Interrupt { cell: Some(cell), signal: Some(signal) };
            invocation.unless_interrupted(link.found.client.ask(request)).await?;
            Answer::Nothing {}
        }
        Work::Comm(comm) => {
            invocation.unless_interrupted(session.send_comm(comm, buffers)).await?;
            Answer::Nothing {}
        }
    };
    Ok((answer, Vec::new()))
}
