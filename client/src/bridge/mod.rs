//! `tpukernel bridge`: the child through which the Python package uses the client and the magics.
//!
//! Python starts one for each `Slice` and one for a kernel's magics, and hands it a socket. There it starts numbered
//! jobs, and hears what they show, ask and give.
//! `notebook-ext/tpukernel/bridge.py` is the other end.

mod channel;
mod job;
mod messages;
mod uploads;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::rc::Rc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;
use tpukernel_base::{Context, Result};

use self::channel::{Receiver, Sender};
use self::job::Job;
use self::messages::{Event, Memory, NO_JOB, Order};
use crate::session::{Finder, Session};
use crate::widgets::Widgets;

/// Serves until Python closes `channel` or ends.
pub async fn serve(channel: UnixStream, find: Finder) -> Result<()> {
    LocalSet::new().run_until(live(channel, find)).await
}

async fn live(channel: UnixStream, find: Finder) -> Result<()> {
    let mut sigterm = signal(SignalKind::terminate()).context("can't handle signals")?;
    let (sender, receiver) = channel::open(channel).context("can't talk to Python")?;
    let to_widgets = sender.clone();
    let widgets = Widgets::new(move |comm, buffers| to_widgets.send(NO_JOB, &Event::Comm(comm), buffers));
    let mut bridge = Bridge { session: Session::new(find, widgets), sender, jobs: HashMap::new() };
    let served = tokio::select! {
        served = bridge.take_orders(receiver) => served,
        _ = sigterm.recv() => Ok(()),
        () = orphaned() => Ok(()),
    };
    bridge.jobs.clear();
    bridge.session.leave().await;
    served
}

/// A fork that C code made may keep Python's end of the channel open.
async fn orphaned() {
    let parent = parent_id();
    while parent_id() == parent {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

struct Bridge {
    session: Rc<Session>,
    sender: Sender,
    jobs: HashMap<u64, Job>,
}

impl Bridge {
    async fn take_orders(&mut self, mut receiver: Receiver) -> Result<()> {
        while let Some((number, order, buffers)) = receiver.receive().await? {
            self.jobs.retain(|_, job| !job.is_finished());
            match order {
                Order::Restore(Memory { settings, choice }) => {
                    self.session.settings.replace(settings);
                    self.session.choice.replace(choice);
                }
                Order::Start(start) => {
                    let job = Job::start(number, *start, buffers, &self.session, &self.sender);
                    self.jobs.insert(number, job);
                }
                Order::Interrupt {} => {
                    self.jobs.get(&number).inspect(|job| job.interrupt());
                    self.sender.send(number, &Event::Interrupted {}, Vec::new());
                }
                Order::Typed(text) => _ = self.jobs.get(&number).map(|job| job.take_input(text)),
                Order::Uploaded {} => _ = self.jobs.get(&number).map(|job| job.uploads.take(buffers)),
                Order::Cancel {} => drop(self.jobs.remove(&number)),
            }
        }
        Ok(())
    }
}
