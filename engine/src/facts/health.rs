//! What the operating system says about the worker: its memory, and how it ended.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tpukernel_base::process::{Stat, proc_file};

use super::family::has_signal;
use super::memory::cgroup_file;

/// A process's resident bytes, and whether a signal has stopped it, if Linux's /proc tells.
pub fn memory_and_frozen(pid: u32) -> Option<(u64, bool)> {
    let stat = Stat::of(pid).ok()??;
    // SAFETY: `sysconf` touches no memory.
    let page = u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    Some((stat.resident_pages * page, stat.stopped))
}

/// Whether it is known to have SIGKILL pending, or to be gone.
fn is_being_killed(pid: u32) -> bool {
    match proc_file(pid, "status") {
        Ok(Some(status)) => has_signal(&String::from_utf8_lossy(&status), "ShdPnd", Signal::SIGKILL) != Some(false),
        Ok(None) => true,
        Err(_) => false,
    }
}

/// Watches the kernel's count of out-of-memory kills in our control group. It is the only evidence that we accept.
pub struct OomWatch {
    file: Option<PathBuf>,
    kills: Option<u64>,
    last_kill: Option<Instant>,
}

impl OomWatch {
    /// A large process takes a while to die.
    const RECENT: Duration = Duration::from_secs(60);

    pub fn new() -> Self {
        let mut watch = Self { file: cgroup_file("memory.oom_control", "memory.events"), kills: None, last_kill: None };
        watch.sample(None);
        watch
    }

    /// A kill that leaves `worker` standing was a child's or a neighbour's, and explains nothing later.
    pub fn sample(&mut self, worker: Option<u32>) {
        // If the count can't be read now, the last one stays, so that the next reading still shows a kill.
        let Some(Ok(text)) = self.file.as_ref().map(std::fs::read_to_string) else { return };
        let kills = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
        if self.kills.is_some() && kills > self.kills && worker.is_none_or(is_being_killed) {
            self.last_kill = Some(Instant::now());
        }
        self.kills = kills;
    }

    /// How a process ended, to follow its name: "exited with code 3".
    pub fn explain(&mut self, status: ExitStatus) -> String {
        let Some(number) = status.signal() else { return format!("exited with code {}", status.code().unwrap_or(-1)) };
        self.sample(None);
        let just_killed = self.last_kill.take().is_some_and(|time| time.elapsed() < Self::RECENT);
        match Signal::try_from(number) {
            Ok(Signal::SIGKILL) if just_killed => "ran out of memory, and the kernel killed it".into(),
            Ok(Signal::SIGSEGV) => "crashed with SIGSEGV (segmentation fault)".into(),
            Ok(signal @ (Signal::SIGABRT | Signal::SIGBUS | Signal::SIGILL | Signal::SIGFPE)) => {
                format!("crashed with {signal}")
            }
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) => format!("was killed by signal {number}"),
        }
    }
}
