//! How a notebook runs and shows its cells.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use tpukernel_wire::protocol::{Guard, Layout, NotebookView, View};

use crate::front_end::Surface;

/// `%pxconfig` sets them, and a cell's flags of the same names override them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub block: bool,
    pub stream: bool,
    pub targets: Option<String>,
    pub verbose: bool,
    /// In seconds, and negative for never.
    pub progress_after: f64,
    /// Empty for none.
    pub signal: String,
    pub layout: Layout,
    pub exact: bool,
    /// With none, the hosts' own default holds.
    #[serde(default)]
    pub guard: Option<Guard>,
    /// Run at the running cell's next boundary. Only a cell's own flag sets it.
    #[serde(default)]
    pub now: bool,
    /// The variables to draw. Only a cell's own flag sets them.
    #[serde(skip)]
    pub plot: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        let (signal, layout) = ("SIGINT".into(), Layout::Order);
        Self {
            block: true,
            stream: true,
            targets: None,
            verbose: false,
            progress_after: 2.0,
            signal,
            layout,
            exact: false,
            guard: None,
            now: false,
            plot: Vec::new(),
        }
    }
}

impl Settings {
    /// For a magic's own cells, which `%pxconfig` has no say in.
    pub fn on(targets: Option<String>) -> Self {
        Self { targets, ..Self::default() }
    }

    pub fn view(&self, surface: Surface) -> View {
        let Self { stream, layout, exact, .. } = *self;
        let progress_after_ms = (self.progress_after >= 0.0).then_some((self.progress_after * 1000.0) as u64);
        let blocks_kernel = self.block && surface == Surface::PythonNotebook;
        View::Notebook(NotebookView { stream, layout, exact, blocks_kernel, progress_after_ms })
    }
}

impl Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { block, stream, verbose, progress_after, signal, .. } = self;
        let [block, stream, verbose] = [block, stream, verbose].map(|on| if *on { "True" } else { "False" });
        let targets = self.targets.as_deref().unwrap_or("all");
        write!(f, "block={block}, stream={stream}, targets={targets}, verbose={verbose}, ")?;
        write!(f, "progress_after={progress_after}, signal={signal}")?;
        f.write_str(if self.exact { ", exact=True" } else { "" })?;
        self.guard.iter().try_for_each(|guard| write!(f, ", guard={}", guard.name()))
    }
}
