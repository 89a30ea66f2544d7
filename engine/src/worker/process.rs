//! One worker's process.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::process::ExitStatus;
use std::task::{Context, Poll};

use bytes::Bytes;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::json;
use tokio::process::Command;
use tpukernel_base::process::Process;
use tpukernel_wire::protocol::Stream;
use tpukernel_wire::{Frames, to_json};

use super::channel::{self, Channel};
use super::messages::{Fault, FromWorker, Output};
use super::pipe::Pipe;
use crate::buffers::Buffers;
use crate::facts::family::{self, Relative};
use crate::facts::marks::{self, Marks};
use crate::facts::{activity, memory};
use crate::sources;

/// The current folder leaves the path for now: a user's json.py must not stand in for the module that we import.
const ENTER: &str = "import sys; sys.path[:] = filter(None, sys.path); import os; \
                     exec(compile(os.environ.pop('TPUKERNEL_BOOT'), '<tpukernel>/boot.py', 'exec'), {'__name__': 'boot'})";

const HASH_SEED: &str = "PYTHONHASHSEED";
const LONGEST_DUMP: usize = 4 << 20;

/// Asks for a stack dump. It is one that programs rarely use.
#[cfg(target_os = "linux")]
const STACK_SIGNAL: i32 = 53;
#[cfg(not(target_os = "linux"))]
const STACK_SIGNAL: i32 = libc::SIGINFO;

#[derive(Debug)]
pub enum WorkerEvent {
    Output(Output),
    Exited(io::Result<ExitStatus>),
    /// The last one, after [`Worker::end_leftovers`].
    LeftoversEnded,
}

/// What all of an engine's workers are started with.
pub struct Launch {
    pub python: String,
    pub preload: bool,
}

pub struct Worker {
    pub pid: u32,
    uuid: String,
    marks: Marks,
    /// The last process that a job said it waits for.
    command: Option<Process>,
    channel: Channel,
    guard: Option<Channel>,
    pipes: Vec<Pipe>,
    /// It is read as it fills, since a crashing worker that waited for room in it would never end.
    stack_dumps: Option<Pipe>,
    stack_dump: String,
    buffers: Frames,
    events: VecDeque<WorkerEvent>,
    has_exited: bool,
    /// The process's end, and later that of its leftovers.
    ending: Option<Pin<Box<dyn Future<Output = WorkerEvent>>>>,
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32)
}

impl Worker {
    pub fn start(launch: &Launch, marks: &Marks, uuid: &str, environment: &[(&str, String)]) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (output, output_writer) = io::pipe()?;
        let mut command = Command::new(&launch.python);
        // With -u, C's stdio is unbuffered too, so a crash can't take the last lines with it.
        command.args(["-u", "-c", ENTER, "tpukernel-worker"]);
        command.env("TPUKERNEL_BOOT", sources::BOOT).env("PYTHONUNBUFFERED", "1").envs(environment.iter().cloned());
        // Otherwise each host would go through a set of strings in an order of its own, and launch in that order.
        if std::env::var_os(HASH_SEED).is_none_or(|seed| seed.is_empty()) {
            command.env(HASH_SEED, "0");
        }
        command.env_remove("IPP_CONNECTION_INFO").env_remove(activity::VARIABLE);
        command.stdin(OwnedFd::from(theirs)).stdout(output_writer.try_clone()?).stderr(output_writer);
        command.envs(marks.variables(uuid));
        let number = marks.number;
        // SAFETY: these calls are async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                marks::set_number(number);
                #[cfg(target_os = "linux")]
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
                Ok(nix::unistd::setsid().map(drop)?)
            })
        };
        let mut channel = Channel::new(ours)?;
        let pipes = vec![Pipe::new(output.into(), Stream::Stderr)?];
        let mut child = command.spawn()?;
        let pid = child.id().ok_or_else(|| io::Error::other("it has no process id"))?;
        let cgroup = memory::cgroup_files();
        let start = json!({"stack_signal": STACK_SIGNAL, "uuid": uuid, "preload": launch.preload, "cgroup": cgroup});
        channel.send(0, to_json(&start), Buffers::Inline(vec![Bytes::from_static(sources::ALL)]));
        Ok(Self {
            pid,
            uuid: uuid.into(),
            marks: marks.clone(),
            command: None,
            channel,
            guard: None,
            pipes,
            stack_dumps: None,
            stack_dump: String::new(),
            buffers: Vec::new(),
            events: VecDeque::new(),
            has_exited: false,
            ending: Some(Box::pin(async move { WorkerEvent::Exited(child.wait().await) })),
        })
    }

    pub fn send(&mut self, job: u64, message: Bytes, buffers: Buffers) {
        self.channel.send(job, message, buffers);
    }

    pub fn tell_guard(&mut self, message: Bytes) {
        if let Some(guard) = &mut self.guard {
            guard.send(0, message, Buffers::default());
        }
    }

    /// Signals the worker and its process group, as a terminal would. It fails only if they are all gone.
    pub fn signal_group(&self, signal: Signal) {
        let _ = killpg(pid(self.pid), signal);
    }

    /// Sends SIGTERM to the worker alone.
    pub fn terminate(&self) {
        if !self.has_exited {
            let _ = kill(pid(self.pid), Signal::SIGTERM);
        }
    }

    /// The worker and all that it started.
    pub fn family(&self) -> Vec<Relative> {
        family::of_worker(self.pid, &self.marks, &self.uuid, self.command.as_ref())
    }

    pub fn has_exited(&self) -> bool {
        self.has_exited
    }

    /// Kills all that the worker, which has exited, left running.
    pub fn end_leftovers(&mut self) {
        self.signal_group(Signal::SIGKILL);
        if let Some(command) =
            self.command.take().filter(|command| Process::find(command.pid).as_ref() == Some(command))
        {
            let _ = killpg(pid(command.pid), Signal::SIGKILL);
        }
        let (marks, uuid) = (self.marks.clone(), self.uuid.clone());
        let ending = tokio::task::spawn_blocking(move || family::end_leftovers(&marks, &uuid));
        self.ending = Some(Box::pin(async move {
            if let Ok(Err(error)) = ending.await {
                log::warn!("something that Python started may still run: {error}");
            }
            WorkerEvent::LeftoversEnded
        }));
    }

    pub fn ask_for_stack(&self) {
        if self.stack_dumps.is_some() && !self.has_exited {
            // SAFETY: sending a signal touches no memory.
            unsafe { libc::kill(self.pid as i32, STACK_SIGNAL) };
        }
    }

    /// What `faulthandler` has written since the last call, on request or in a crash.
    pub fn take_stack_dump(&mut self) -> String {
        self.read_stack_dump();
        std::mem::take(&mut self.stack_dump)
    }

    pub fn forget_stack_dump(&mut self) {
        self.stack_dump = String::new();
    }

    /// Says whether there was anything to read.
    fn read_stack_dump(&mut self) -> bool {
        let Some(Output::Text { text, .. }) = self.stack_dumps.as_mut().and_then(Pipe::read) else { return false };
        if self.stack_dump.len() < LONGEST_DUMP {
            self.stack_dump += &text;
        }
        true
    }

    fn poll_stack_dump(&mut self, context: &mut Context) {
        while self.stack_dumps.as_ref().is_some_and(|pipe| pipe.file.poll_read_ready(context).is_ready()) {
            let had_some = self.read_stack_dump();
            self.stack_dumps.take_if(|pipe| pipe.closed);
            match self.stack_dumps.as_ref().map(|pipe| pipe.file.poll_read_ready(context)) {
                _ if had_some => {}
                Some(Poll::Ready(Ok(mut ready))) => ready.clear_ready(),
                _ => return,
            }
        }
    }

    /// Waits until something happens, and returns all that has. Unless `reading`, output stays in the pipes. It is safe to cancel.
    pub async fn listen(&mut self, reading: bool) -> VecDeque<WorkerEvent> {
        while self.events.is_empty() {
            let (room, room_for_guard) = (self.channel.room(), self.guard.as_ref().and_then(Channel::room));
            tokio::select! {
                () = poll_fn(|context| self.poll(context, reading)) => {}
                Some(()) = futures::future::OptionFuture::from(room) => self.channel.write(),
                Some(()) = futures::future::OptionFuture::from(room_for_guard) => self.guard.iter_mut().for_each(Channel::write),
            }
        }
        std::mem::take(&mut self.events)
    }

    fn poll(&mut self, context: &mut Context, reading: bool) -> Poll<()> {
        if let Some(Poll::Ready(end)) = self.ending.as_mut().map(|ending| ending.as_mut().poll(context)) {
            (self.ending, self.has_exited) = (None, true);
            self.drain_socket();
            self.events.extend(self.pipes.iter_mut().filter_map(Pipe::read).map(WorkerEvent::Output));
            self.events.push_back(end);
            return Poll::Ready(());
        }
        self.poll_stack_dump(context);
        if !reading {
            return Poll::Pending;
        }
        let mut progress = self.channel.poll_read(context);
        self.take_frames();
        for at in 0..self.pipes.len() {
            if let Some(Poll::Ready(held)) = self.pipes.get(at).map(|pipe| pipe.poll_held(context)) {
                // The worker sends nothing while a pipe holds something, so what the socket has now came first. What
                // the pipe gets from now on may come after a later message.
                self.drain_socket();
                let Some(pipe) = self.pipes.get_mut(at) else { break };
                match (pipe.read_at_most(held), pipe.file.poll_read_ready(context)) {
                    (None, Poll::Ready(Ok(mut ready))) => ready.clear_ready(),
                    (text, _) => self.events.extend(text.map(WorkerEvent::Output)),
                }
                progress = Poll::Ready(());
            }
        }
        self.pipes.retain(|pipe| !pipe.closed);
        progress
    }

    fn drain_socket(&mut self) {
        // A thread that never stops printing must not hold the engine here.
        let _ = (0..64).all(|_| self.channel.read());
        self.take_frames();
    }

    fn take_frames(&mut self) {
        loop {
            let output = match self.channel.next_frame() {
                Ok(None) => return,
                Ok(Some(frame)) => self.take_frame(frame),
                Err(cause) => Some(Output::Unreadable { job: 0, fault: Fault::Channel, cause }),
            };
            self.events.extend(output.map(WorkerEvent::Output));
        }
    }

    fn take_frame(&mut self, channel::Frame { kind, job, body }: channel::Frame) -> Option<Output> {
        match kind {
            channel::STDOUT => self.take_text(job, Stream::Stdout, &body),
            channel::STDERR => self.take_text(job, Stream::Stderr, &body),
            channel::BUFFER => {
                self.buffers.push(body);
                None
            }
            _ => {
                let output = Output::parse(job, &body, std::mem::take(&mut self.buffers));
                if let Output::Message { message, .. } = &output {
                    self.heed(job, message);
                }
                Some(output)
            }
        }
    }

    /// Gives nothing if the text could be added to the last.
    fn take_text(&mut self, of_job: u64, of_stream: Stream, bytes: &[u8]) -> Option<Output> {
        let more = String::from_utf8_lossy(bytes);
        if let Some(WorkerEvent::Output(Output::Text { job, stream, text })) = self.events.back_mut()
            && (*job, *stream) == (Some(of_job), of_stream)
        {
            *text += &more;
            return None;
        }
        Some(Output::Text { job: Some(of_job), stream: of_stream, text: more.into_owned() })
    }

    fn heed(&mut self, job: u64, message: &FromWorker) {
        match message {
            FromWorker::Ready { .. } => {
                self.stack_dumps = self.take_pipe(Stream::Stderr);
                let guard = self.take_descriptor().and_then(|socket| Channel::new(socket.into()));
                self.guard = guard.inspect_err(|cause| log::error!("can't reach Python's guard: {cause}")).ok();
            }
            FromWorker::Pipes {} => {
                self.pipes.iter_mut().for_each(|pipe| pipe.job = pipe.job.or(Some(job)));
                let new = [Stream::Stdout, Stream::Stderr].map(|stream| self.take_pipe(stream));
                self.pipes.extend(new.into_iter().flatten());
            }
            FromWorker::Command(pid) => self.command = Process::find(*pid),
            _ => {}
        }
    }

    fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        self.channel.descriptors.pop_front().ok_or_else(|| io::Error::other("it did not arrive"))
    }

    /// A pipe that came with the last message.
    fn take_pipe(&mut self, stream: Stream) -> Option<Pipe> {
        let pipe = self.take_descriptor().and_then(|descriptor| Pipe::new(descriptor, stream));
        pipe.inspect_err(|cause| log::error!("can't read one of Python's pipes: {cause}")).ok()
    }
}
