//! After `%pxrestart --keep`: hosts that had lost their variables get what the others have kept in full.
//!
//! `engine/worker/saves/lend.py` is the hosts' side.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tpukernel_base::{Rank, Ranks};
use tpukernel_wire::protocol::read_values;

use crate::front_end::Outcome;
use crate::invocation::Invocation;
use crate::saves::Calls;

#[derive(Deserialize)]
struct Plan {
    index: Value,
    /// The members of each lender's archive that are needed.
    wanted: BTreeMap<Rank, Vec<String>>,
}

pub async fn lend(invocation: &Invocation, lenders: &Ranks, absent: &Ranks) -> Outcome<()> {
    let (calls, borrowers) = (Calls(invocation), absent.to_string());
    let ask = async |name, arguments: Value, targets: &str| {
        let finished = calls.call_with(name, arguments, Vec::new(), Some(targets)).await?;
        finished.check_answered()?;
        Outcome::Ok(finished)
    };
    let offered = read_values::<Value>(&ask("lend.offer", json!({}), &lenders.to_string()).await?.ending.values)?;
    let offers = Vec::from_iter(offered.into_iter().map(|(_, offer)| offer));
    let planned = ask("lend.plan", json!({"offers": offers}), &lenders.first().unwrap_or(0).to_string()).await?;
    let (_, Plan { index, wanted }) = read_values(&planned.ending.values)?.pop().ok_or_else(crate::unexpected)?;
    for (lender, members) in &wanted {
        ask("lend.pack", json!({"members": members}), &lender.to_string()).await?;
        let mut offset = 0;
        loop {
            let piece = ask("lend.give", json!({"offset": offset}), &lender.to_string()).await?.buffers;
            let Some(size) = piece.first().map(|piece| piece.len()) else { break };
            calls.call_with("lend.take", json!({"lender": lender, "offset": offset}), piece, Some(&borrowers)).await?;
            offset += size;
        }
    }
    let arguments = json!({"index": index, "lenders": Vec::from_iter(wanted.keys())});
    calls.call_with("lend.unpack", arguments, Vec::new(), Some(&borrowers)).await?;
    let (to, from) = (absent.named(), lenders.named());
    invocation
        .warn(format!("The values of {from} were copied to {to}, so one that differed only there is now wrong.\n"));
    Ok(())
}

/// Takes up a lending that did not end.
pub async fn lend_again(invocation: &Invocation) -> Outcome<()> {
    let answers = Calls(invocation).ask_all::<bool>("restore.has_kept", json!({})).await?;
    let ranks = |wanted| answers.iter().find(|(_, has_kept)| *has_kept == wanted).map(|(ranks, _)| ranks);
    match ranks(true).zip(ranks(false)) {
        Some((lenders, absent)) => lend(invocation, lenders, absent).await,
        None => Ok(()),
    }
}
