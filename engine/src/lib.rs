//! Supervises one worker and keeps it connected. Each part uses only those listed after it.
//!
//! | Part | Job |
//! |---|---|
//! | `link` | Finds the controller, ours or ipyparallel's, and carries orders and reports |
//! | `host` | The thin loop: gives events to the supervisor, and does what it asks |
//! | `bulk` | Fetches pushes from other hosts, and passes them on |
//! | `ipyparallel` | Turns its clients' requests into jobs, and jobs' events into Jupyter messages |
//! | `supervision` | Decides, with no I/O and no clock |
//! | `worker` | The Python process, its socket and its pipes |
//! | `facts` | What the operating system knows: processes, memory, stacks, the temporary folder |

mod buffers;
mod bulk;
mod config;
mod facts;
mod host;
mod ipyparallel;
mod link;
mod sources;
mod supervision;
mod worker;

pub use config::{Config, Source, Startup};
use tpukernel_base::Result;

/// Runs the engine until it is told to stop. It needs a single-threaded runtime on the main thread, because the
/// kernel ends the worker when the thread that started it ends.
pub async fn run(config: Config) -> Result<()> {
    tpukernel_base::process::raise_file_limit();
    // Parsing the command line took more memory than an idle engine needs.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives free pages back.
    unsafe {
        libc::malloc_trim(0)
    };
    let mut host = host::Host::new(&config)?;
    let result = link::keep_connected(&config, &mut host).await;
    host.kill_worker().await;
    result
}
