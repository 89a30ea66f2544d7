//! A client of our controller that carries its calls across cuts and controller restarts.

use std::collections::BTreeMap;
use std::ops::RangeToInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, MissedTickBehavior};
use tpukernel_base::{Error, ErrorKind, Result, random_hex};
use tpukernel_wire::link::PART;
use tpukernel_wire::protocol::{self, CellId, Cursor, Output, Reply, Request, Status, Stream, View};
use tpukernel_wire::{Frames, Key};

use crate::buffers::{Buffers, Wants};
use crate::connection::{ANSWER_TIMEOUT, Connection, UNASKED};

/// How long a client keeps dialling a controller that went away.
const RECONNECT_FOR: Duration = Duration::from_secs(60);
/// A cut that is mended within this time is not worth a word.
const TELL_AFTER: Duration = Duration::from_secs(2);
/// The slowest link that is not taken for a cut.
const BYTES_PER_SECOND: u64 = 128 << 10;
/// Replies that may wait for a slow reader before the connection stops being read.
const UNREAD: usize = 16;
/// Streamed bytes that may wait for the connection, and so stand before an interrupt.
const UNSENT: usize = 1 << 20;

const RUNS_ON_HINT: &str = "A cell that had started runs on, and `%pxattach` or `tpukernel logs -f` follows it";
const CUT_NOTICE: &str = "Lost the connection to the controller. The cell runs on; trying again for a minute.";

type Answer = Result<(Reply, Frames)>;

struct Pending {
    /// What to send to a new connection. It moves on as the call does.
    request: Request,
    buffers: Buffers,
    replies: mpsc::Sender<Answer>,
    /// Its owner has had `Accepted`, which comes again on every new connection.
    is_accepted: bool,
}

impl Pending {
    /// Shows a line of our own among a cell's output, if this call is waiting for a cell.
    fn tell(&self, notice: &str) {
        let Request::Follow { cell: Some(_), view, cursor: cursor @ Cursor { ended: false, .. } } = &self.request
        else {
            return;
        };
        let cursor = cursor.clone();
        let reply = match view {
            View::Events => Reply::Events { reports: Vec::new(), notices: vec![notice.into()], progress: None, cursor },
            View::Notebook(_) => Reply::Outputs {
                outputs: vec![Output::Stream { name: Stream::Stderr, text: format!("{notice}\n") }],
                cursor,
            },
        };
        let _ = self.replies.try_send(Ok((reply, Vec::new())));
    }

    /// The `id` of its `Run`, if it is one.
    fn run_id(&self) -> Option<&String> {
        match &self.request {
            Request::Run(run) => Some(&run.id),
            Request::Follow { cursor, .. } => Some(&cursor.request),
            _ => None,
        }
    }

    /// Notes how far the call has come, and says whether more replies can follow.
    fn advance(&mut self, reply: &Reply) -> bool {
        match (reply, &mut self.request) {
            (Reply::Accepted { cell, .. }, Request::Run(run)) => {
                let cursor = Cursor { request: run.id.clone(), ..Cursor::default() };
                self.request = Request::Follow { cell: Some(*cell), view: run.view, cursor };
                if let Buffers::Held(sent) = &mut self.buffers {
                    sent.clear();
                }
            }
            (Reply::Accepted { cell, .. }, Request::Follow { cell: followed, .. }) => *followed = Some(*cell),
            (
                Reply::Outputs { cursor: new, .. } | Reply::Events { cursor: new, .. },
                Request::Follow { cursor, .. },
            ) => {
                *cursor = Cursor { request: std::mem::take(&mut cursor.request), ..new.clone() };
            }
            (Reply::Ended(_), Request::Follow { cursor, .. }) => {
                (cursor.ended, self.buffers) = (true, Buffers::default())
            }
            (Reply::Input { .. } | Reply::Comm(_), _) => {}
            _ => return false,
        }
        true
    }
}

/// The replies to one request.
pub struct Call(mpsc::Receiver<Answer>);

impl Call {
    /// The next reply. A refusal, or a controller that stays away, is an error. It is safe to cancel.
    pub async fn next(&mut self) -> Result<(Reply, Frames)> {
        match self.0.recv().await.unwrap_or_else(|| Err(Error::new("the connection to the controller has ended")))? {
            (Reply::Refused(error), _) => Err(error),
            answer => Ok(answer),
        }
    }
}

#[derive(Clone)]
pub struct Client {
    requests: UnboundedSender<(Pending, bool)>,
    /// That of the slice that it first reached.
    key: Key,
    is_connected: Arc<AtomicBool>,
}

impl Client {
    pub async fn connect(connection_file: &Path) -> Result<Self> {
        let name = random_hex(16);
        let connection = Connection::open(connection_file, &name).await?;
        let (requests, inbox) = mpsc::unbounded_channel();
        let (key, is_connected) = (connection.key().clone(), Arc::new(AtomicBool::new(true)));
        let driver = Driver {
            path: connection_file.into(),
            key: key.clone(),
            is_connected: is_connected.clone(),
            name,
            calls: BTreeMap::new(),
            last_call: UNASKED,
        };
        tokio::spawn(driver.run(connection, inbox));
        Ok(Self { requests, key, is_connected })
    }

    /// Whether it has a connection now, and to the slice that it first reached.
    pub fn is_connected(&self) -> bool {
        self.is_connected.load(Ordering::Relaxed)
    }

    pub(crate) fn key(&self) -> &Key {
        &self.key
    }

    pub fn is_same_slice(&self, other: &Self) -> bool {
        self.key.is(&other.key)
    }

    fn enqueue(&self, request: Request, buffers: Buffers, unasked: bool) -> Call {
        let (replies, call) = mpsc::channel(UNREAD);
        let _ = self.requests.send((Pending { request, buffers, replies, is_accepted: false }, unasked));
        Call(call)
    }

    /// Sends a request. Read or drop the call: while its replies wait, no other call gets any.
    pub fn start(&self, request: Request, buffers: Frames) -> Call {
        self.start_with(request, Buffers::Held(buffers))
    }

    pub(crate) fn start_with(&self, request: Request, buffers: Buffers) -> Call {
        self.enqueue(request, buffers, false)
    }

    /// The replies that answer no request: widgets' messages.
    pub fn unasked(&self) -> Call {
        self.enqueue(Request::Ping {}, Buffers::default(), true)
    }

    /// Sends a request that has one reply.
    pub async fn ask(&self, request: Request) -> Result<Reply> {
        Ok(self.start(request, Vec::new()).next().await?.0)
    }

    pub async fn status(&self) -> Result<Status> {
        match self.ask(Request::Status {}).await? {
            Reply::Status(status) => Ok(*status),
            _ => Err(unexpected()),
        }
    }
}

pub fn unexpected() -> Error {
    Error::new("the controller gave an answer that this tpukernel does not know")
        .hint("use the same version on both sides")
}

/// Tells a connection that is cut from one that is slow.
#[derive(Default)]
struct Silence {
    lasted: Duration,
    /// The size of the reply that is on its way.
    downloading: u64,
}

impl Silence {
    fn after(reply: &Reply) -> Self {
        let downloading = if let Reply::Coming { bytes } = reply { *bytes } else { 0 };
        Self { lasted: Duration::ZERO, downloading }
    }

    /// Counts a heartbeat. An answer can't overtake a large message, in either direction.
    fn is_too_long(&mut self, uploading: u64) -> bool {
        let transfer = Duration::from_secs(self.downloading.saturating_add(uploading) / BYTES_PER_SECOND);
        let is_too_long = self.lasted > ANSWER_TIMEOUT + transfer;
        self.lasted += protocol::HEARTBEAT;
        is_too_long
    }
}

/// What a ping may be behind.
fn on_the_way(buffers: &Buffers) -> u64 {
    match buffers {
        Buffers::Held(frames) => frames.iter().map(|frame| frame.len() as u64).sum(),
        Buffers::Streamed { .. } => 2 * UNSENT as u64,
    }
}

fn send_pieces(connection: &mut Connection, cell: CellId, offset: u64, stretch: Option<Bytes>) {
    let Some(stretch) = stretch else { return connection.send(u64::MAX, &Request::Piece { cell, offset }, Vec::new()) };
    for start in (0..stretch.len()).step_by(PART) {
        let piece = stretch.slice(start..stretch.len().min(start + PART));
        connection.send(u64::MAX, &Request::Piece { cell, offset: offset + start as u64 }, vec![piece]);
    }
}

struct Driver {
    path: PathBuf,
    key: Key,
    is_connected: Arc<AtomicBool>,
    name: String,
    calls: BTreeMap<u64, Pending>,
    last_call: u64,
}

impl Driver {
    async fn run(mut self, first: Connection, mut inbox: UnboundedReceiver<(Pending, bool)>) {
        let (first_key, mut connection) = (self.key.clone(), Ok(first));
        loop {
            match connection {
                Ok(connection) => {
                    self.is_connected.store(connection.key().is(&first_key), Ordering::Relaxed);
                    if !self.serve(connection, &mut inbox).await {
                        return;
                    }
                    self.is_connected.store(false, Ordering::Relaxed);
                }
                Err(error) => self.fail(..=self.last_call, error).await,
            }
            let sent = self.last_call;
            // A call that was under way is worth waiting for. A new one should hear at once that nobody is there.
            let patience = if self.is_waiting() { RECONNECT_FOR } else { Duration::ZERO };
            while !self.is_waiting() {
                let Some((call, unasked)) = inbox.recv().await else { return };
                self.add(call, unasked);
            }
            connection = self.reconnect(patience).await;
            // Another slice has taken the name, and its cells have the same numbers as ours.
            if let Ok(new) = &connection
                && !new.key().is(&std::mem::replace(&mut self.key, new.key().clone()))
            {
                self.fail(..=sent, Error::new("the slice was stopped, and another has taken its name")).await;
            }
        }
    }

    async fn fail(&mut self, calls: RangeToInclusive<u64>, error: Error) {
        for (_, call) in self.calls.extract_if(calls, |number, _| *number != UNASKED).collect::<Vec<_>>() {
            let error = match (&call.request, &error.hint) {
                (Request::Run(_) | Request::Follow { .. }, Some(hint)) if error.kind == ErrorKind::Unreachable => {
                    error.clone().hint(format!("{hint}. {RUNS_ON_HINT}"))
                }
                _ => error.clone(),
            };
            let _ = call.replies.send(Err(error)).await;
        }
    }

    fn is_waiting(&self) -> bool {
        let ended = |call: &Pending| matches!(&call.request, Request::Follow { cursor, .. } if cursor.ended);
        self.calls.range(UNASKED + 1..).any(|(_, call)| !call.replies.is_closed() && !ended(call))
    }

    fn add(&mut self, call: Pending, unasked: bool) -> u64 {
        self.calls.retain(|_, call| !call.replies.is_closed());
        self.last_call += 1;
        let number = if unasked { UNASKED } else { self.last_call };
        self.calls.insert(number, call);
        number
    }

    async fn reconnect(&self, patience: Duration) -> Result<Connection> {
        let mut dialling = std::pin::pin!(self.dial_until(Instant::now() + patience));
        if let Ok(opened) = tokio::time::timeout(TELL_AFTER, &mut dialling).await {
            return opened;
        }
        self.calls.values().for_each(|call| call.tell(CUT_NOTICE));
        dialling.await.inspect(|_| self.calls.values().for_each(|call| call.tell("Connected again.")))
    }

    async fn dial_until(&self, deadline: Instant) -> Result<Connection> {
        loop {
            match Connection::open(&self.path, &self.name).await {
                Err(_) if self.path.try_exists().is_ok_and(|exists| !exists) => {
                    return Err(Error::of(ErrorKind::NotFound, "the slice has been stopped")
                        .hint("start it with `tpukernel up`"));
                }
                Err(error) if error.kind != ErrorKind::Incompatible && Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                opened => return opened,
            }
        }
    }

    fn transmit(&mut self, connection: &mut Connection, number: u64) {
        let Some(call) = self.calls.get_mut(&number).filter(|_| number != UNASKED) else { return };
        if let Request::Run(run) = &mut call.request
            && run.epoch.is_empty()
        {
            run.epoch = connection.epoch.clone();
            run.streamed = if let Buffers::Streamed { sizes, .. } = &call.buffers { Some(sizes.clone()) } else { None };
        }
        connection.send(number, &call.request, call.buffers.held());
    }

    /// Serves until the connection is cut, and says whether the client is still wanted.
    async fn serve(&mut self, mut connection: Connection, inbox: &mut UnboundedReceiver<(Pending, bool)>) -> bool {
        for number in self.calls.keys().copied().collect::<Vec<_>>() {
            self.transmit(&mut connection, number);
        }
        let mut beat = tokio::time::interval_at(Instant::now() + protocol::HEARTBEAT, protocol::HEARTBEAT);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silence, mut wants, mut reading) = (Silence::default(), Wants::default(), None);
        loop {
            if reading.is_none() {
                let has_room = connection.has_room(UNSENT);
                reading = wants.next().map(|stretch| Box::pin(async { tokio::join!(stretch, has_room).0 }));
            }
            tokio::select! {
                received = connection.receive() => {
                    let Some((number, reply, buffers)) = received else { return true };
                    silence = Silence::after(&reply);
                    match reply {
                        Reply::Coming { .. } => {}
                        Reply::Wanted { request, cell, offset, length, anew } => {
                            let call = self.calls.values().find(|call| call.run_id() == Some(&request));
                            let read = call.and_then(|call| match &call.buffers {
                                Buffers::Streamed { read, .. } => Some(read.clone()),
                                Buffers::Held(_) => None,
                            });
                            wants.add(cell, offset..offset.saturating_add(length), anew, read);
                        }
                        reply => self.deliver(number, reply, buffers).await,
                    }
                }
                Some((cell, offset, stretch)) = OptionFuture::from(reading.as_mut()) => {
                    reading = None;
                    send_pieces(&mut connection, cell, offset, stretch);
                }
                request = inbox.recv() => {
                    let Some((call, unasked)) = request else { return false };
                    let number = self.add(call, unasked);
                    self.transmit(&mut connection, number);
                }
                _ = beat.tick() => {
                    if silence.is_too_long(self.calls.values().map(|call| on_the_way(&call.buffers)).sum()) {
                        return true;
                    }
                    connection.send(u64::MAX, &Request::Ping {}, Vec::new());
                }
            }
        }
    }

    async fn deliver(&mut self, number: u64, reply: Reply, buffers: Frames) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        let is_repeated = matches!(reply, Reply::Accepted { .. }) && std::mem::replace(&mut call.is_accepted, true);
        let more = call.advance(&reply);
        let wanted = is_repeated || call.replies.send(Ok((reply, buffers))).await.is_ok();
        if !(more && wanted) {
            self.calls.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given_up_after(last: &Reply, uploading: u64) -> Duration {
        let mut silence = Silence::after(last);
        while !silence.is_too_long(uploading) {}
        silence.lasted
    }

    #[test]
    fn a_large_message_on_a_slow_link_is_not_taken_for_a_cut() {
        let (minute, bytes) = (Duration::from_secs(60), 60 * BYTES_PER_SECOND);
        assert!(given_up_after(&Reply::Done {}, 0) < minute / 3);
        assert!(given_up_after(&Reply::Coming { bytes }, 0) > minute);
        assert!(given_up_after(&Reply::Done {}, bytes) > minute);
    }
}
