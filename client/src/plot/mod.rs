//! Keeps the chart of `%%px --plot` up to date. The hosts record, in `engine/worker/looks/plot.py`, and this asks them.

mod chart;
mod curve;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use tpukernel_base::{Rank, Ranks, random_hex};
use tpukernel_wire::protocol::{CellId, Output};

use self::curve::Recording;
use crate::client::Client;
use crate::peek::Peek;

/// A larger slice is asked less often, so that about this many hosts answer in a second.
const HOSTS_A_SECOND: f64 = 64.0;
const FIRST_LOOK: Duration = Duration::from_millis(300);
const PATIENCE_SECONDS: u32 = 5;

pub struct Plot {
    client: Client,
    cell: CellId,
    targets: Ranks,
    /// Each host's last answer, which outlives the host.
    recordings: RefCell<BTreeMap<Rank, Rc<Recording>>>,
    display_id: String,
    is_displayed: Cell<bool>,
}

impl Plot {
    pub fn new(client: Client, cell: CellId, targets: Ranks) -> Self {
        Self {
            client,
            cell,
            targets,
            recordings: RefCell::default(),
            display_id: random_hex(8),
            is_displayed: Cell::new(false),
        }
    }

    /// The cell's own output may clear the chart away.
    pub fn note(&self, outputs: &[Output]) {
        if outputs.contains(&Output::ClearOutput {}) {
            self.is_displayed.set(false);
        }
    }

    pub async fn keep_drawing(&self, show: impl Fn(Output)) -> Infallible {
        tokio::time::sleep(FIRST_LOOK).await;
        loop {
            self.draw(false).await.into_iter().for_each(&show);
            tokio::time::sleep(Duration::from_secs_f64((self.targets.len() as f64 / HOSTS_A_SECOND).max(1.0))).await;
        }
    }

    /// Gives nothing until a host has begun the cell. A failure leaves the chart as it was, and never fails the cell.
    pub async fn draw(&self, is_final: bool) -> Option<Output> {
        let (arguments, targets) = (json!({"cell": self.cell, "is_final": is_final}), Some(self.targets.to_string()));
        let peek = Peek { name: "plot.read", arguments, targets, patience_seconds: PATIENCE_SECONDS };
        let patience = Duration::from_secs(2 * u64::from(PATIENCE_SECONDS));
        let answers = tokio::time::timeout(patience, peek.some::<Option<Recording>>(&self.client)).await;
        let (mut recordings, mut silent) = (self.recordings.borrow_mut(), self.targets.clone());
        for (ranks, recording) in answers.into_iter().flatten().flat_map(|peeked| peeked.answers) {
            if let Some(recording) = recording.map(Rc::new) {
                recordings.extend(ranks.iter().map(|rank| (rank, recording.clone())));
                silent = silent.without(&ranks);
            }
        }
        if recordings.is_empty() {
            return None;
        }
        let mut page = chart::page(&recordings, is_final);
        if is_final && !silent.is_empty() {
            page.alert(&format!("The last steps of {} are missing: no answer came.", silent.named()));
        }
        let (bundle, display_id) = (page.into_bundle(), self.display_id.clone());
        Some(match self.is_displayed.replace(true) {
            true => Output::UpdateDisplayData { bundle, display_id },
            false => Output::DisplayData { bundle, display_id: Some(display_id) },
        })
    }
}
