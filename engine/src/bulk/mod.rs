//! Gets a call's large buffers from where the controller says, and offers them to other hosts meanwhile.

mod relay;
mod store;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tpukernel_wire::Key;
use tpukernel_wire::protocol::{Bulk, CellId, Up};

use self::relay::Setback;
use self::store::Store;
use crate::buffers::Buffers;

/// For a firewall that lets only some ports through.
const PORT: &str = "TPUKERNEL_RELAY_PORT";
const REPORT_EVERY: Duration = Duration::from_millis(400);

pub enum News {
    Report(Up),
    /// The cell's buffers, or why it has none.
    Arrived(CellId, Buffers),
}

struct Fetching {
    cell: CellId,
    store: Arc<Store>,
    /// At most one, which gives its source back.
    task: JoinSet<(SocketAddr, Result<(), Setback>)>,
    report_at: Instant,
}

struct Listening {
    address: SocketAddr,
    key: Key,
    _task: JoinSet<()>,
}

#[derive(Default)]
pub struct Bulks {
    listening: Option<Listening>,
    offer: watch::Sender<Option<Arc<Store>>>,
    /// Whose bulk is on offer.
    cell: CellId,
    fetching: Option<Fetching>,
    news: Vec<News>,
}

fn no_room(cause: &io::Error) -> Buffers {
    Buffers::Lost(format!("this host has no room for the data: {cause}"))
}

impl Bulks {
    pub fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    /// `ip` is the address by which this host reaches the controller. Without a listener, others only fetch elsewhere.
    pub fn listen(&mut self, ip: IpAddr, key: &Key) {
        self.listening.take_if(|listening| listening.address.ip() != ip || !listening.key.is(key));
        if self.listening.is_none() {
            let port = std::env::var(PORT).ok().and_then(|port| port.trim().parse().ok()).unwrap_or(0);
            let started = self.start_listening(SocketAddr::new(ip, port), key);
            self.listening = started
                .or_else(|cause| {
                    log::warn!("can't listen on port {port} for other hosts, so another is tried: {cause}");
                    self.start_listening(SocketAddr::new(ip, 0), key)
                })
                .ok();
        }
        self.news.extend(self.listening.as_ref().map(|listening| News::Report(Up::Listening(listening.address))));
    }

    fn start_listening(&self, address: SocketAddr, key: &Key) -> io::Result<Listening> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, mut task) = (listener.local_addr()?, JoinSet::new());
        task.spawn(relay::serve(listener.try_into()?, key.clone(), self.offer.subscribe()));
        Ok(Listening { address, key: key.clone(), _task: task })
    }

    /// Gives what the cell has for buffers until they have arrived.
    pub fn begin(&mut self, cell: CellId, bulk: &Bulk) -> Buffers {
        self.end(None, "a later cell came");
        match Store::new(bulk).map(Arc::new) {
            Ok(store) => {
                self.offer.send_replace(Some(store.clone()));
                let (task, report_at) = (JoinSet::new(), Instant::now() + REPORT_EVERY);
                (self.cell, self.fetching) = (cell, Some(Fetching { cell, store, task, report_at }));
                Buffers::Coming
            }
            Err(cause) => no_room(&cause),
        }
    }

    /// With no cell: whichever it has.
    pub fn end(&mut self, cell: Option<CellId>, why: &str) {
        if cell.is_none_or(|cell| cell == self.cell) {
            self.offer.send_replace(None);
            let why = format!("not all of the data came, since {why}, so nothing has changed on this host");
            self.news.extend(self.fetching.take().map(|fetching| News::Arrived(fetching.cell, Buffers::CutShort(why))));
        }
    }

    /// Stops fetching for a cell that has ended, as by an interrupt.
    pub fn keep_only(&mut self, cell: Option<CellId>) {
        if self.fetching.take_if(|fetching| Some(fetching.cell) != cell).is_some() {
            self.offer.send_replace(None);
        }
    }

    pub fn set_source(&mut self, cell: CellId, address: Option<SocketAddr>) {
        let Some(Fetching { store, task, .. }) = self.fetching.as_mut().filter(|fetching| fetching.cell == cell) else {
            return;
        };
        *task = JoinSet::new();
        match (address, &self.listening) {
            (Some(address), Some(Listening { key, .. })) => {
                let fetching = relay::fetch(address, key.clone(), store.clone());
                task.spawn(async move { (address, fetching.await) });
            }
            (Some(_), None) => self.report(address),
            (None, _) => {}
        }
    }

    pub fn take_piece(&mut self, cell: CellId, offset: u64, piece: &[u8]) {
        if let Some(fetching) = self.fetching.as_ref().filter(|fetching| fetching.cell == cell) {
            let added = fetching.store.add(offset, piece);
            self.settle(added);
        }
    }

    fn report(&mut self, failed: Option<SocketAddr>) {
        if let Some(Fetching { cell, store, report_at, .. }) = &mut self.fetching {
            *report_at = Instant::now() + REPORT_EVERY;
            self.news.push(News::Report(Up::Fetched { cell: *cell, bytes: store.filled(), failed }));
        }
    }

    fn settle(&mut self, stored: io::Result<()>) {
        let Some(Fetching { cell, store, .. }) = &self.fetching else { return };
        if stored.is_ok() && store.filled() < store.total {
            return;
        }
        let (cell, buffers) = (*cell, stored.and_then(|()| store.buffers()));
        match &buffers {
            Ok(_) => self.report(None),
            Err(_) => drop(self.offer.send_replace(None)),
        }
        self.fetching = None;
        self.news.push(News::Arrived(cell, buffers.unwrap_or_else(|cause| no_room(&cause))));
    }

    /// Waits until there is news. It is safe to cancel.
    pub async fn work(&mut self) {
        let Some(Fetching { task, report_at, .. }) = &mut self.fetching else { return std::future::pending().await };
        let fetched = OptionFuture::from((!task.is_empty()).then(|| task.join_next()));
        tokio::select! {
            Some(Some(Ok((address, fetched)))) = fetched => match fetched {
                Ok(()) => self.settle(Ok(())),
                Err(Setback::NoRoom(cause)) => self.settle(Err(cause)),
                Err(Setback::Source(cause)) => {
                    log::warn!("can't fetch a push from {address}: {cause}");
                    self.report(Some(address));
                }
            },
            () = sleep_until(*report_at) => self.report(None),
        }
    }
}
