//! What `%pxsave`, `%pxrestore` and `%pxrestart --keep` share: calling the hosts, and agreeing on the names.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tpukernel_base::{Error, Ranks, random_hex};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{self, Agreed, Json, Loaded, Task, read_values};

use crate::buffers::Buffers;
use crate::follow;
use crate::front_end::Outcome;
use crate::invocation::Invocation;

/// A clean-up that takes longer, as behind another cell, goes on by itself.
const CLEANING: Duration = Duration::from_secs(2);

pub struct Calls<'a>(pub &'a Invocation);

impl Calls<'_> {
    async fn call(&self, name: &str, arguments: Value, targets: Option<&str>) -> Outcome<follow::Finished> {
        self.call_with(name, arguments, Vec::new(), targets).await
    }

    pub async fn call_with(
        &self,
        name: &str,
        arguments: Value,
        buffers: Frames,
        targets: Option<&str>,
    ) -> Outcome<follow::Finished> {
        let task = Task::Call { name: name.into(), arguments: Json::of(&arguments) };
        follow::call(self.0, task, Buffers::of_call(buffers), targets.map(String::from)).await
    }

    pub async fn tell_all(&self, name: &str, arguments: Value) -> Outcome<()> {
        self.call(name, arguments, None).await.map(drop)
    }

    pub async fn ask_all<T: DeserializeOwned>(&self, name: &str, arguments: Value) -> Outcome<Vec<(Ranks, T)>> {
        let finished = self.call(name, arguments, None).await?;
        finished.check_answered()?;
        Ok(read_values(&finished.ending.values)?)
    }

    pub async fn ask_one<T: DeserializeOwned>(&self, name: &str, arguments: Value) -> Outcome<T> {
        let finished = self.call(name, arguments, Some("0")).await?;
        finished.check_answered()?;
        Ok(read_values(&finished.ending.values)?.pop().ok_or_else(crate::unexpected)?.1)
    }

    /// Lets the hosts free what a failed attempt holds, even after an interrupt. Its own failure is not the news.
    pub async fn clean_up(&self, name: &str, arguments: Value) {
        let Ok(client) = self.0.session.client().await else { return };
        let task = Task::Call { name: name.into(), arguments: Json::of(&arguments) };
        let run = protocol::Run::new(task, None, protocol::View::Events);
        let mut call = client.start(protocol::Request::Run(run), Vec::new());
        drop(call.next().await);
        let ending = async { while !matches!(call.next().await, Ok((protocol::Reply::Ended(_), _)) | Err(_)) {} };
        drop(tokio::time::timeout(CLEANING, ending).await);
    }
}

pub fn warn(invocation: &Invocation, agreed: &Agreed) {
    Some(agreed.warnings()).filter(|text| !text.is_empty()).into_iter().for_each(|text| invocation.warn(text));
}

/// Sets the variables of the save in `folder`, or else those kept over a restart. If it fails, none has changed.
pub async fn restore(invocation: &Invocation, folder: Option<&str>) -> Outcome<Agreed> {
    let (calls, restore) = (Calls(invocation), random_hex(8));
    let attempt = async {
        let loaded = calls.ask_all::<Loaded>("restore.load", json!({"restore": restore, "folder": folder})).await?;
        if loaded.windows(2).any(|pair| pair[0].1.kept_as != pair[1].1.kept_as) {
            return Err(Error::new("no variable was changed: the hosts kept theirs at different times").into());
        }
        let agreed = Agreed::of(loaded.iter().map(|(ranks, loaded)| (ranks, &loaded.names)));
        let is_done = loaded.iter().all(|(_, loaded)| loaded.unloaded.is_empty());
        let without: Vec<&String> = agreed.left_out.keys().collect();
        calls.tell_all("restore.apply", json!({"restore": restore, "without": without, "is_done": is_done})).await?;
        warn(invocation, &agreed);
        if folder.is_none() && !is_done {
            invocation.warn("What did not load is still kept: `%pxrestore --kept` sets all the variables again.\n");
        }
        Ok(agreed)
    };
    let outcome = attempt.await;
    if outcome.is_err() {
        calls.clean_up("restore.discard", json!({"restore": restore})).await;
    }
    outcome
}
