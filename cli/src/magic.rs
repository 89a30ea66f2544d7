//! The commands that are a magic, with a terminal in place of its notebook.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::LocalSet;
use tpukernel_base::{Context, Error, ErrorKind, Result};
use tpukernel_client::magics::Magic;
use tpukernel_client::{Answer, CellEvent, Found, FrontEnd, Invocation, Outcome, Session, Stop, Surface, Widgets};
use tpukernel_slice::Progress;
use tpukernel_wire::protocol::{Json, Output, Stream, Verdict};

use crate::run::Signals;
use crate::slices::{Connected, WhichController};
use crate::terminal::{Reporter, print, say};

#[derive(Debug, clap::Args)]
pub struct Args<Own: clap::Args> {
    #[command(flatten)]
    magic: Own,
    #[command(flatten)]
    which: WhichController,
}

struct Terminal {
    reporter: Reporter,
    /// What a notebook would update in place. It is printed when its cell has ended.
    displays: RefCell<Vec<(String, String)>>,
}

impl Terminal {
    fn update(&self, id: String, text: String) {
        text.lines().last().map_or_else(|| self.reporter.clear(), |line| self.reporter.step(line));
        let mut displays = self.displays.borrow_mut();
        match displays.iter_mut().find(|(known, _)| *known == id) {
            Some((_, shown)) => *shown = text,
            None => displays.push((id, text)),
        }
    }

    fn flush(&self) {
        self.displays.take().iter().filter(|(_, text)| !text.is_empty()).for_each(|(_, text)| self.reporter.note(text));
    }
}

impl FrontEnd for Terminal {
    fn surface(&self) -> Surface {
        Surface::Terminal
    }

    fn show(&self, output: Output) {
        match output {
            Output::Stream { name: Stream::Stdout, text } => {
                self.reporter.clear();
                print(&text);
            }
            Output::Stream { text, .. } => self.reporter.note(text.trim_end()),
            Output::DisplayData { bundle, display_id: Some(display_id) }
            | Output::UpdateDisplayData { bundle, display_id } => self.update(display_id, bundle.plain_text()),
            Output::DisplayData { bundle, .. } | Output::ExecuteResult { bundle } => {
                self.reporter.note(&bundle.plain_text());
            }
            Output::ClearOutput {} => drop(self.displays.take()),
        }
    }

    fn page(&self, data: Json) {
        data.parse::<BTreeMap<String, String>>()
            .iter()
            .flat_map(|data| data.get("text/plain"))
            .for_each(|text| print(text));
    }

    fn can_ask(&self) -> bool {
        std::io::stdin().is_terminal()
    }

    fn ask(&self, prompt: String, _: bool) -> oneshot::Receiver<String> {
        let (answer, answered) = oneshot::channel();
        self.reporter.clear();
        eprint!("{prompt}");
        std::thread::spawn(|| std::io::stdin().lines().next().and_then(Result::ok).map(|line| answer.send(line)));
        answered
    }

    fn hear(&self, event: CellEvent) {
        match event {
            CellEvent::Outputs { outputs, shown: true, .. } => outputs.into_iter().for_each(|output| self.show(output)),
            CellEvent::Ended(_) => self.flush(),
            CellEvent::Accepted { .. } | CellEvent::Outputs { .. } | CellEvent::Lost { .. } => {}
        }
    }

    fn interrupt_delay(&self) -> Duration {
        Duration::ZERO
    }
}

pub async fn run<M: Magic + clap::Args>(Args { magic, which }: Args<M>, report: fn(&str)) -> Result<()> {
    let connected = which.connect(&Reporter::new()).await?;
    invoke(&connected, &mut Signals::listen()?, async |invocation| magic.run(invocation, String::new()).await, report)
        .await
}

pub async fn invoke(
    Connected { client, file, slice }: &Connected,
    signals: &mut Signals,
    magic: impl AsyncFnOnce(&Invocation) -> Outcome,
    report: fn(&str),
) -> Result<()> {
    let session = Session::new(crate::kernel::find, Widgets::new(|_, _| {}));
    session.use_slice(Found {
        client: client.clone(),
        name: slice.as_ref().map(|slice| slice.record.name.clone()),
        connection_file: file.clone(),
    });
    let (count, interrupts) = watch::channel(0);
    let front_end = Rc::new(Terminal { reporter: Reporter::new(), displays: RefCell::default() });
    let folder = std::env::current_dir().context("can't find the current folder")?;
    let invocation = Invocation { session, front_end, interrupts, folder, is_method: false };
    let tasks = LocalSet::new();
    let outcome = tasks.run_until(async {
        let mut running = std::pin::pin!(magic(&invocation));
        loop {
            tokio::select! {
                outcome = &mut running => break outcome,
                () = signals.next() => count.send_modify(|count| *count += 1),
            }
        }
    });
    match outcome.await {
        Ok(Answer::Report { text, .. }) => report(&text),
        Ok(_) => {}
        Err(Stop::Error(error)) => return Err(error),
        Err(Stop::Cell(ending)) => {
            ending.error.iter().for_each(|failure| say(&failure.traceback.join("\n")));
            return Err(match ending.verdict {
                Verdict::Interrupted => Error::of(ErrorKind::Interrupted, "it was interrupted"),
                Verdict::Refused => Error::new("it was refused"),
                Verdict::Ok | Verdict::Error => Error::new(format!("it failed on {}", ending.failed.named())),
            });
        }
    }
    Ok(())
}
