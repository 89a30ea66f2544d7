//! Whether the folder for saves will do: that all hosts share it, and how its room and speed suit the variables.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tpukernel_base::text::{duration, size};
use tpukernel_base::{Error, Rank, Ranks, Result, random_hex};
use tpukernel_wire::protocol::Json;

use super::Scene;
use super::asking::Asking;

/// What all hosts together write to try it. A smaller save says little of its speed.
const TRIAL_BYTES: u64 = 64 << 20;
/// What GKE gives the pods of a Spot node.
const SHORTEST_NOTICE: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_mins(2);
/// Two are kept while a third is written.
const SAVES_AT_ONCE: u64 = 3;

#[derive(Deserialize)]
struct Tried {
    seconds: f64,
    free: Option<u64>,
}

#[derive(Debug)]
enum Stage {
    Writing(String, Asking),
    Counting(Asking),
}

#[derive(Debug, Default)]
pub struct Storage {
    /// A trial is wanted once all hosts are there.
    is_due: bool,
    trial: Option<Stage>,
    deadline: Option<Instant>,
    pub fault: Option<String>,
    bytes_per_second: Option<f64>,
    /// As last seen. A bucket has no limit.
    pub free: Option<u64>,
}

impl Storage {
    pub fn try_again(&mut self) {
        (self.is_due, self.fault) = (true, None);
    }

    pub fn is_being_tried(&self) -> bool {
        self.is_due || self.trial.is_some()
    }

    pub fn take_answer(&mut self, question: u64, rank: Rank, answer: &Option<Json>) -> bool {
        let asking = self.trial.as_mut().map(|(Stage::Writing(_, asking) | Stage::Counting(asking))| asking);
        asking.is_some_and(|asking| asking.take_answer(question, rank, answer))
    }

    pub fn advance(&mut self, scene: &mut Scene) {
        if let Err(error) = self.take_next_step(scene) {
            (self.trial, self.fault) = (None, Some(error.message).filter(|_| scene.are_all_well()));
        }
    }

    fn take_next_step(&mut self, scene: &mut Scene) -> Result<()> {
        let all = scene.hosts.ranks();
        let bytes = TRIAL_BYTES / all.len().max(1) as u64;
        if self.trial.is_some() && Some(scene.step.now) > self.deadline {
            return Err(Error::new(format!(
                "the folder for saves took no {} in {}",
                size(TRIAL_BYTES),
                duration(PATIENCE)
            )));
        }
        match &self.trial {
            None if self.is_due && scene.are_all_well() => {
                let trial = random_hex(4);
                self.deadline = Some(scene.step.now + PATIENCE);
                let asking = Asking::start(scene, "try_folder", json!({"trial": trial, "size": bytes}), all);
                (self.is_due, self.trial) = (false, Some(Stage::Writing(trial, asking)));
            }
            Some(Stage::Writing(trial, asking)) => {
                let Some(tried) = asking.outcome::<Tried>(scene).transpose()? else { return Ok(()) };
                let arguments = json!({"trial": trial, "hosts": all.len()});
                self.note_speed(TRIAL_BYTES, tried.iter().map(|(_, tried)| tried.seconds).fold(0.0, f64::max));
                self.free = tried.iter().filter_map(|(_, tried)| tried.free).min();
                self.trial = Some(Stage::Counting(Asking::start(scene, "end_trial", arguments, all)));
            }
            Some(Stage::Counting(asking)) => {
                let counted: Option<Vec<(Ranks, IgnoredAny)>> = asking.outcome(scene).transpose()?;
                self.trial.take_if(|_| counted.is_some());
            }
            None => {}
        }
        Ok(())
    }

    pub fn note_speed(&mut self, bytes: u64, seconds: f64) {
        if bytes >= TRIAL_BYTES && seconds > 0.0 {
            self.bytes_per_second = Some(bytes as f64 / seconds);
        }
    }

    /// `saved` is the size of the autosaves that are there already.
    pub fn lack_of_room(&self, bytes: u64, saved: u64) -> Option<String> {
        let (room, needed) = (self.free?.saturating_add(saved), bytes.saturating_mul(SAVES_AT_ONCE));
        (room < needed).then(|| {
            let (bytes, needed, room) = (size(bytes), size(needed), size(room));
            format!(
                "an autosave takes {bytes}, so keeping two while a third is written takes {needed}, and there is room \
                 for {room}. Make room, or use a larger --save-dir."
            )
        })
    }

    pub fn lack_of_speed(&self, bytes: u64, interval: Duration) -> Option<String> {
        let speed = self.bytes_per_second?;
        let time = Duration::try_from_secs_f64(bytes as f64 / speed).ok()?;
        let notice = format!("a preemption notice, which may last only {}", duration(SHORTEST_NOTICE));
        let too_slow_for = match (time > interval, time > SHORTEST_NOTICE) {
            (false, false) => return None,
            (true, false) => format!("one every {}", duration(interval)),
            (false, true) => notice,
            (true, true) => format!("one every {}, and for {notice}", duration(interval)),
        };
        let (bytes, time, speed) = (size(bytes), duration(time), size(speed as u64));
        Some(format!(
            "an autosave of {bytes} takes about {time} at {speed}/s, which is too slow for {too_slow_for}. Delete what \
             need not be saved, or use a faster --save-dir, such as a bucket."
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_model_on_a_basic_filestore_is_too_slow_for_both() {
        let mut storage = Storage::default();
        storage.note_speed(100_000_000, 1.0);
        storage.note_speed(1000, 1.0);
        let warning = |bytes, minutes| storage.lack_of_speed(bytes, Duration::from_mins(minutes));
        assert!(
            warning(84_000_000_000, 10).unwrap().contains("14m00s at 95 MiB/s, which is too slow for one every 10m")
        );
        assert!(warning(84_000_000_000, 20).unwrap().contains("too slow for a preemption notice"));
        assert_eq!(warning(1_000_000_000, 10), None);
    }

    #[test]
    fn there_must_be_room_for_three() {
        let lacks = |free, saved| Storage { free, ..Storage::default() }.lack_of_room(10, saved).is_some();
        assert_eq!([lacks(Some(29), 0), lacks(Some(10), 20), lacks(None, 0)], [true, false, false]);
    }
}
