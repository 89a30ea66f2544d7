//! A progress bar that comes only if the work takes several rounds, and goes when it ends.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tpukernel_base::{random_hex, text};
use tpukernel_wire::protocol::{Bundle, Json, Output};

use crate::invocation::Invocation;

const PERIOD: Duration = Duration::from_millis(250);
const WIDTH: usize = 30;

pub struct Progress<'a> {
    invocation: &'a Invocation,
    total: u64,
    done: u64,
    began: Instant,
    drawn: Instant,
    display_id: Option<String>,
}

impl<'a> Progress<'a> {
    pub fn new(invocation: &'a Invocation, total: u64) -> Self {
        Self { invocation, total, done: 0, began: Instant::now(), drawn: Instant::now(), display_id: None }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        if (self.display_id.is_some() && self.drawn.elapsed() < PERIOD) || self.done >= self.total {
            return;
        }
        self.drawn = Instant::now();
        let bar = "█".repeat((self.done as f64 / self.total as f64 * WIDTH as f64) as usize);
        let rate = self.done as f64 / self.began.elapsed().as_secs_f64();
        let line = format!("Fetching |{bar:WIDTH$}| {}", text::transfer(self.done, self.total, rate));
        self.show(&json!({"text/plain": line}));
    }

    fn show(&mut self, data: &Value) {
        let bundle = Bundle { data: Json::of(data), metadata: Json::of(&json!({})) };
        self.invocation.front_end.show(match self.display_id.clone() {
            Some(display_id) => Output::UpdateDisplayData { bundle, display_id },
            None => Output::DisplayData { bundle, display_id: Some(self.display_id.insert(random_hex(8)).clone()) },
        });
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        if self.display_id.is_some() {
            self.show(&json!({"text/plain": ""}));
        }
    }
}
