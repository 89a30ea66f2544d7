//! Brings files from the hosts, each distinct content once. `engine/worker/looks/files.py` is the other end.

mod folder;
mod progress;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use tpukernel_base::text::count;
use tpukernel_base::{Context, Error, ErrorKind, Rank, Ranks, Result};

use self::folder::{Staging, Survey};
use self::progress::Progress;
use crate::front_end::Outcome;
use crate::invocation::Invocation;
use crate::peek::Peek;

/// What one host sends at a time, and what all do. The controller holds one round.
const PIECE: u64 = 4 << 20;
const ROUND: u64 = 64 << 20;
/// What a piece counts for at least, which bounds how many a round has.
const SMALLEST_PIECE: u64 = 8 << 10;
const PATIENCE_SECONDS: u32 = 300;

/// A host's file.
#[derive(Clone, Deserialize)]
pub struct Listed {
    /// Its path on the host.
    pub source: String,
    /// The path that it is to have, below the target folder.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub mode: u32,
}

/// One content, with all the places that want it.
struct Content {
    size: u64,
    sha256: String,
    sources: BTreeMap<Rank, String>,
    /// Each with its mode, and whether something may be replaced there.
    places: Vec<(PathBuf, u32, bool)>,
}

struct Piece {
    content: usize,
    offset: u64,
    length: u64,
}

pub struct Fetched {
    /// Files that were there already, with the same content.
    pub unchanged: usize,
    pub travelled: u64,
}

/// Gives each piece to the host with the least to send, of those that have it.
fn share_out(contents: &[Content]) -> BTreeMap<Rank, VecDeque<Piece>> {
    let (mut queues, mut loads) = (BTreeMap::<Rank, VecDeque<Piece>>::new(), HashMap::<Rank, u64>::new());
    for (content, Content { size, sources, .. }) in contents.iter().enumerate() {
        for offset in (0..(*size).max(1)).step_by(PIECE as usize) {
            let Some(rank) = sources.keys().min_by_key(|rank| loads.get(rank).copied()) else { continue };
            let length = PIECE.min(size - offset);
            *loads.entry(*rank).or_default() += length.max(SMALLEST_PIECE);
            queues.entry(*rank).or_default().push_back(Piece { content, offset, length });
        }
    }
    queues
}

fn next_round(queues: &mut BTreeMap<Rank, VecDeque<Piece>>) -> BTreeMap<Rank, Vec<Piece>> {
    let (mut round, mut total) = (BTreeMap::<Rank, Vec<Piece>>::new(), 0);
    for (rank, queue) in queues {
        let limit = ROUND.min(total + PIECE);
        while total < limit
            && let Some(piece) = queue.pop_front()
        {
            total += piece.length.max(SMALLEST_PIECE);
            round.entry(*rank).or_default().push(piece);
        }
    }
    round
}

async fn ask_for(
    invocation: &Invocation,
    contents: &[Content],
    round: BTreeMap<Rank, Vec<Piece>>,
) -> Outcome<Vec<(Bytes, Piece)>> {
    let wanted = |rank, pieces: &[Piece]| {
        Vec::from_iter(
            pieces.iter().map(|piece| json!([contents[piece.content].sources.get(rank), piece.offset, piece.length])),
        )
    };
    let pieces = BTreeMap::from_iter(round.iter().map(|(rank, pieces)| (rank, wanted(rank, pieces))));
    let targets = Some(round.keys().copied().collect::<Ranks>().to_string());
    let peek =
        Peek { name: "files.read", arguments: json!({"pieces": pieces}), targets, patience_seconds: PATIENCE_SECONDS };
    let mut sent = invocation.unless_interrupted(peek.all::<()>(&invocation.client().await?)).await?.buffers;
    let mut arrived = Vec::new();
    for (rank, pieces) in round {
        let mut data = sent.remove(&rank).unwrap_or_default();
        if data.len() as u64 != pieces.iter().map(|piece| piece.length).sum::<u64>() {
            return Err(Error::new(format!("what rank {rank} sent was lost on the way")).hint("try again").into());
        }
        arrived.extend(pieces.into_iter().map(|piece| (data.split_to(piece.length as usize), piece)));
    }
    Ok(arrived)
}

async fn transfer(invocation: &Invocation, staging: Staging, contents: Vec<Content>) -> Outcome<u64> {
    let mut lacking = Vec::from_iter(contents.iter().map(|content| content.size));
    let total = lacking.iter().copied().fold(0, u64::saturating_add);
    let (mut queues, mut progress) = (share_out(&contents), Progress::new(invocation, total));
    let (staging, contents) = (Arc::new(staging), Arc::new(contents));
    loop {
        let round = next_round(&mut queues);
        if round.is_empty() {
            return Ok(total);
        }
        let arrived = ask_for(invocation, &contents, round).await?;
        let bytes = arrived.iter().map(|(_, piece)| piece.length).sum();
        let (staging, contents) = (staging.clone(), contents.clone());
        let write = move || -> Result<Vec<u64>> {
            for (data, Piece { content, offset, length }) in arrived {
                staging.write(content, offset, &data)?;
                lacking[content] -= length;
                if lacking[content] == 0 {
                    staging.put_in_place(content, &contents[content])?;
                }
            }
            Ok(lacking)
        };
        lacking = invocation
            .unless_interrupted(async { tokio::task::spawn_blocking(write).await.context("writing failed")? })
            .await?;
        progress.advance(bytes);
    }
}

/// Writes each file below `folder`, whole or not at all. Without `yes` it asks before it replaces any.
pub async fn fetch(
    invocation: &Invocation,
    folder: PathBuf,
    files: Vec<(Rank, Listed)>,
    yes: bool,
) -> Outcome<Fetched> {
    let target = folder.clone();
    let survey = invocation.blocking("Looking at the files that are here", move || Survey::of(&target, files)).await?;
    let Survey { contents, unchanged, in_the_way } = survey;
    if let Some(first) = in_the_way.first().filter(|_| !yes) {
        let (files, first) = (count(in_the_way.len(), "file"), first.display());
        invocation
            .confirm(
                Error::of(ErrorKind::NeedsConsent, format!("{files} here would be replaced, such as {first}.")),
                "Go ahead?",
            )
            .await?;
    }
    if contents.is_empty() {
        return Ok(Fetched { unchanged, travelled: 0 });
    }
    let needed = contents.iter().map(|content| content.size.saturating_mul(content.places.len() as u64));
    let needed = needed.fold(0, u64::saturating_add);
    let staging = invocation.blocking("Making the folder", move || Staging::new(&folder, needed)).await?;
    Ok(Fetched { unchanged, travelled: transfer(invocation, staging, contents).await? })
}
