//! Asking the hosts for something that they answer beside their cell. `engine/worker/looks/peeks.py` is the other end.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tpukernel_base::{Error, Rank, Ranks, Result};
use tpukernel_wire::protocol::{Json, Query, Reply, Request};

use crate::client::{Client, unexpected};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer<T> {
    Ok(T),
    Failure { message: String, hint: Option<String> },
}

pub struct Peek<'a> {
    pub name: &'a str,
    pub arguments: Value,
    pub targets: Option<String>,
    pub patience_seconds: u32,
}

pub struct Peeked<T> {
    pub answers: Vec<(Ranks, T)>,
    pub buffers: BTreeMap<Rank, Bytes>,
    /// Why some target gave no answer.
    pub fault: Option<Error>,
}

impl Peek<'_> {
    pub async fn some<T: DeserializeOwned>(self, client: &Client) -> Result<Peeked<T>> {
        let Self { name, arguments, targets, patience_seconds } = self;
        let query = Query { msg_type: name.into(), content: Json::of(&arguments) };
        let mut call = client.start(Request::Peek { targets, query, patience_seconds }, Vec::new());
        let (Reply::Peeked { values, silent, with_buffer }, buffers) = call.next().await? else {
            return Err(unexpected());
        };
        let (mut answers, mut fault) = (Vec::new(), None);
        for (ranks, answer) in tpukernel_wire::protocol::read_values(&values)? {
            match answer {
                Answer::Ok(value) => answers.push((ranks, value)),
                Answer::Failure { message, hint } => {
                    let error = Error::new(format!("on {}, {message}", ranks.named()));
                    fault.get_or_insert(hint.into_iter().fold(error, Error::hint));
                }
            }
        }
        let silence =
            || Error::new(format!("{} gave no answer", silent.named())).hint("`%pxstatus` and `%pxstack` say why");
        let fault = fault.or_else(|| (!silent.is_empty()).then(silence));
        Ok(Peeked { answers, buffers: with_buffer.iter().zip(buffers).collect(), fault })
    }

    pub async fn all<T: DeserializeOwned>(self, client: &Client) -> Result<Peeked<T>> {
        let mut peeked = self.some(client).await?;
        peeked.fault.take().map_or(Ok(peeked), Err)
    }
}
