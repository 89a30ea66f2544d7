//! Turns `faulthandler`'s dumps into stacks that show the user's code, and that are equal on hosts in the same place.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use tpukernel_wire::protocol::{CellId, Task};

use crate::sources;

const REMEMBERED_CELLS: usize = 200;
const LONGEST_CELL: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(50);
const MOST_POLLS: u32 = 60;
/// When asked, the worker adds a stack under this heading for each task of the main thread's event loop.
const TASK: &str = "Task (most recent call first):";
const END_OF_TASKS: &str = "End of tasks\n";
/// That takes the GIL, which another thread may hold.
const POLLS_FOR_TASKS: u32 = 20;

/// A dump that the worker is writing. It has no end mark, so it is complete once it stops growing.
pub struct Dump {
    /// The controller's questions that it will answer.
    pub questions: Vec<u64>,
    pub text: String,
    pub next_poll: Instant,
    polls: u32,
    /// The poll at which to give up on the tasks, once they were asked for.
    tasks_due: Option<u32>,
}

impl Dump {
    pub fn new(now: Instant, question: u64) -> Self {
        Self { questions: vec![question], text: String::new(), next_poll: now + POLL, polls: 0, tasks_due: None }
    }

    /// Adds what has come since the last poll, and says whether to wait for more.
    pub fn grows(&mut self, now: Instant, more: &str) -> bool {
        self.text += more;
        (self.next_poll, self.polls) = (now + POLL, self.polls + 1);
        match self.tasks_due {
            Some(due) => !self.text.ends_with(END_OF_TASKS) && self.polls < due,
            None => (self.text.is_empty() || !more.is_empty()) && self.polls <= MOST_POLLS,
        }
    }

    /// For a dump that has stopped growing: whether to ask for the tasks now, and wait for those.
    pub fn begins_to_await_tasks(&mut self) -> bool {
        let main_thread = self.text.rsplit("(most recent call first):").next().unwrap_or_default();
        let is_in_a_loop = main_thread.lines().filter_map(Frame::parse).any(|frame| frame.function == "_run_once");
        let begins = is_in_a_loop && self.tasks_due.is_none();
        self.tasks_due = self.tasks_due.or(begins.then_some(MOST_POLLS.min(self.polls + POLLS_FOR_TASKS)));
        begins
    }
}

struct Frame<'a> {
    file: &'a str,
    line: usize,
    function: &'a str,
}

impl<'a> Frame<'a> {
    /// Reads `  File "name", line 3 in function`.
    fn parse(text: &'a str) -> Option<Self> {
        let (file, rest) = text.trim_start().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(Self { file, line: line.parse().unwrap_or(0), function })
    }

    fn cell(&self) -> Option<CellId> {
        self.file.strip_prefix("<ipython-input-")?.split('-').next()?.parse().ok()
    }

    /// Its path in `worker/`, if it is the worker's own.
    fn worker_path(&self) -> Option<&'a str> {
        self.file.strip_prefix("<tpukernel>/")
    }

    /// Whether it does what the user asked for, such as a pull, or waits for an array.
    fn is_an_operation(&self) -> bool {
        self.worker_path().is_some_and(|path| {
            (path.starts_with("transfer/") && path != "transfer/calls.py") || path == "frameworks/readiness.py"
        })
    }

    fn is_hidden(&self) -> bool {
        (self.file.starts_with("<tpukernel") && !self.is_an_operation()) || self.file == "<string>"
    }

    /// Whether it is part of what gets a cell running.
    fn is_machinery(&self) -> bool {
        self.is_hidden()
            || ["/IPython/", "/asyncio/", "/selectors.py", "/threading.py"].iter().any(|part| self.file.contains(part))
    }
}

struct Source {
    cell: CellId,
    /// The name of a file that came from the user's machine.
    script: Option<String>,
    text: String,
}

/// The text of recent cells, for the lines under their frames.
pub struct Sources {
    cells: VecDeque<Source>,
    /// Where the worker keeps code that is in no file of this host and is not a whole cell, under its frames' name.
    kept: Option<PathBuf>,
}

impl Sources {
    pub fn new(scratch: Option<&Path>) -> Self {
        Self { cells: VecDeque::new(), kept: scratch.map(|scratch| scratch.join("sources")) }
    }

    fn kept_file(&self, frame: &Frame) -> Option<PathBuf> {
        let file = Path::new(frame.file.trim_start_matches('/'));
        let is_inside = file.components().all(|part| part != Component::ParentDir);
        Some(self.kept.as_ref()?.join(file)).filter(|kept| is_inside && kept.is_file())
    }

    fn is_users(&self, frame: &Frame) -> bool {
        self.source(frame).is_some() || self.kept_file(frame).is_some()
    }

    pub fn remember(&mut self, cell: CellId, task: &Task) {
        let (script, code) = match task {
            // IPython drops a cell's leading blank lines.
            Task::Code(code) => (None, code.trim_start()),
            Task::Script { source, argv, .. } => (argv.first().cloned(), source.as_str()),
            _ => return,
        };
        if self.cells.len() == REMEMBERED_CELLS {
            self.cells.pop_front();
        }
        self.cells.push_back(Source { cell, script, text: code[..code.floor_char_boundary(LONGEST_CELL)].into() });
    }

    fn source(&self, frame: &Frame) -> Option<&str> {
        let is_its =
            |source: &&Source| frame.cell() == Some(source.cell) || source.script.as_deref() == Some(frame.file);
        self.cells.iter().rfind(is_its).map(|source| source.text.as_str())
    }

    fn line(&self, frame: &Frame) -> Option<String> {
        let line = |text: &str| Some(text.lines().nth(frame.line.checked_sub(1)?)?.trim().to_owned());
        if let Some(kept) = self.kept_file(frame) {
            return line(&std::fs::read_to_string(kept).ok()?);
        }
        match self.source(frame).map(Cow::from).or_else(|| sources::find(frame.worker_path()?).map(Cow::from)) {
            Some(text) => line(&text),
            // Reading a pipe or a device could hold the engine for ever.
            None if Path::new(frame.file).is_file() => line(&std::fs::read_to_string(frame.file).ok()?),
            None => None,
        }
    }

    fn show(&self, frames: &[Frame]) -> String {
        let shown = frames.iter().rev().skip_while(|frame| frame.is_machinery()).filter(|frame| !frame.is_hidden());
        let show = |frame: &Frame| {
            let cell = frame.cell().filter(|_| self.kept_file(frame).is_none());
            let place = cell.map_or_else(|| format!("File \"{}\"", frame.file), |cell| format!("Cell {cell}"));
            let source = self.line(frame).map(|line| format!("    {line:.200}\n")).unwrap_or_default();
            format!("  {place}, line {}, in {}\n{source}", frame.line, frame.function)
        };
        let shown: Vec<String> = shown.map(show).collect();
        let fold = |equal: &[String]| match equal.len() {
            ..=3 => equal.concat(),
            many => format!("{}  [that frame, {} more times]\n", equal[0], many - 1),
        };
        shown.chunk_by(|a, b| a == b).map(fold).collect()
    }

    /// The stacks that have some of the user's code, in an order that does not depend on which began first.
    fn others(&self, stacks: &[Vec<Frame>], one: &str, many: &str) -> String {
        let stacks = stacks.iter().filter(|stack| stack.iter().any(|frame| self.is_users(frame)));
        let mut shown: Vec<String> = stacks.map(|stack| self.show(stack)).collect();
        shown.sort();
        let fold = |equal: &[String]| match equal.len() {
            1 => format!("  In {one}:\n{}", equal[0]),
            number => format!("  In {number} {many}:\n{}", equal[0]),
        };
        shown.chunk_by(|a, b| a == b).map(fold).collect()
    }

    /// The main thread's stack, most recent call last, then those of tasks and other threads that run a cell's code.
    pub fn describe(&self, dump: &str) -> String {
        let (mut threads, mut tasks, mut is_task) = (Vec::<Vec<Frame>>::new(), Vec::new(), false);
        for line in dump.lines() {
            let is_heading = line.ends_with("(most recent call first):");
            is_task = if is_heading { line == TASK } else { is_task };
            let stacks = if is_task { &mut tasks } else { &mut threads };
            stacks.extend(is_heading.then(Vec::new));
            stacks.last_mut().into_iter().for_each(|stack| stack.extend(Frame::parse(line)));
        }
        // Python lists the newest thread first.
        let main = if dump.lines().any(|line| line == "...") {
            "  Python lists only its 100 newest threads, so the main one is missing.\n".into()
        } else {
            threads.pop().map(|main| self.show(&main)).unwrap_or_default()
        };
        main + &self.others(&tasks, "a task", "tasks") + &self.others(&threads, "another thread", "other threads")
    }
}
