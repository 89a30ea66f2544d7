//! Carries out our own clients' requests. `docs/protocol.md` lists them.

use std::collections::BTreeSet;

use tpukernel_base::text::count;
use tpukernel_base::{Error, ErrorKind, Ranks, Result};
use tpukernel_wire::protocol::{CellId, Cursor, Down, Envelope, Owner, Reply, Request, Run, Task};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::zmtp::codec::BUFFER_COUNT_LIMIT;
use tpukernel_wire::{Frames, Message, WireError, to_json};

use super::parts::Parts;
use crate::clients::Caller;
use crate::history::{LogRequest, is_costly_to_recall};
use crate::io::Step;
use crate::journal::{Restart, Submission};
use crate::keeping;
use crate::questions::Kind;
use crate::viewers::Follower;
use crate::{sharing, status};

/// More than any host has memory for.
const MOST_STREAMED: u64 = 16 << 40;

pub fn take(parts: &mut Parts, step: &mut Step, peer: PeerId, message: Message) -> Result<(), WireError> {
    let Envelope { call, stamp } = message.metadata()?;
    let caller = Caller { peer, call };
    let Some(stamp) = stamp else {
        parts.replays.check(&message)?;
        parts.disconnect_client(peer);
        return parts.clients.greet(step, caller, &message, parts.cells.index().last_id());
    };
    let Some(request) = parts.clients.open(step, caller, stamp, &message)? else { return Ok(()) };
    if let Some(answer) = carry_out(parts, step, caller, request, message.buffers).transpose() {
        parts.clients.answer(step, caller, answer);
    }
    Ok(())
}

/// Returns the reply, unless it has gone or comes later.
fn carry_out(
    parts: &mut Parts,
    step: &mut Step,
    caller: Caller,
    request: Request,
    buffers: Frames,
) -> Result<Option<Reply>> {
    let done = Some(Reply::Done {});
    parts.may_advance |=
        !matches!(request, Request::Ping {} | Request::Comm(_) | Request::Log { .. } | Request::Piece { .. });
    match request {
        Request::Hello { .. } | Request::Ping {} => parts.clients.reply_at_once(step, caller, &Reply::Done {}),
        Request::Status {} => _ = parts.questions.open(caller, Kind::Status, BTreeSet::new(), step.now),
        Request::Grid {} => {
            let status = parts.status(step);
            let shown = Reply::Shown { text: status::table(&status), html: Some(status::grid(&status)) };
            parts.clients.reply_at_once(step, caller, &shown);
        }
        Request::Cells {} => return Ok(Some(Reply::Cells(parts.cells.summaries(step.now)))),
        Request::Run(request) => run(parts, step, caller, request, buffers)?,
        Request::Follow { cell, view, cursor } => return follow(parts, step, cell, Follower { caller, view, cursor }),
        Request::Interrupt { .. } | Request::Input { .. } if parts.clients.was_carried_out(caller) => return Ok(done),
        Request::Interrupt { cell, signal } => {
            parts.clients.note_carried_out(caller);
            parts.cells.interrupt(step, cell, signal.as_deref().unwrap_or("SIGINT"));
            return Ok(done);
        }
        Request::Input { cell, text } => {
            parts.clients.note_carried_out(caller);
            if let Some(rank) = parts.cells.take_prompt(cell) {
                parts.hosts.send(rank, &Down::Input { cell, text }, Vec::new());
            }
            return Ok(done);
        }
        Request::Piece { cell, offset } => {
            parts.carry(|transfers, scene| {
                transfers.take_piece(scene, cell, offset, buffers.into_iter().next(), step.now)
            });
        }
        Request::Withdraw { cell } => {
            parts.cells.withdraw(step, cell);
            parts.carry(|transfers, _| transfers.desert(cell));
            return Ok(done);
        }
        Request::Keep { yes } => {
            parts.care.check_not_parked()?;
            parts.hosts.check_restartable()?;
            if parts.cells.running().any(|cell| cell.submission.chore && cell.inside.is_none()) {
                return Err(Error::of(ErrorKind::Busy, "nothing was restarted: the hosts are busy with an autosave"));
            }
            keeping::check_ready(&parts.hosts, step.now)?;
            let (after, absent) = (parts.cells.index().last_shown().unwrap_or(0), keeping::absent(&parts.hosts));
            let awaited = parts.hosts.ranks().without(&absent).iter().collect();
            let question = parts.questions.open(caller, Kind::Keep(after, absent), awaited, step.now);
            let since = parts.guard.out_of_step_since(&parts.hosts, step.now);
            keeping::ask(&mut parts.hosts, question, since, yes, step.now);
        }
        Request::Care { change, remembered } => {
            let settings = parts.look_after(step, |care, scene| care.configure(scene, change, remembered));
            return Ok(Some(Reply::Care(settings)));
        }
        Request::Restart { yes, kept_after } => {
            if !parts.clients.was_carried_out(caller) {
                restart(parts, step, parts.clients.owner(caller), yes, kept_after)?;
                parts.clients.note_carried_out(caller);
            }
            parts.questions.open(caller, Kind::Restart, BTreeSet::new(), step.now);
        }
        Request::Dismiss {} => {
            parts.collectives.dismiss(step);
            parts.care.dismiss_loss(step);
            parts.guard.dismiss()?;
            return Ok(done);
        }
        Request::Stack { targets } => {
            let targets = parts.hosts.select(targets.as_deref())?;
            parts.questions.ask_for_stacks(&mut parts.hosts, caller, targets, step.now);
        }
        Request::Query { targets, query } => {
            let targets = parts.hosts.select(targets.as_deref())?;
            parts.questions.ask_one_host(&mut parts.hosts, caller, &targets, query, step.now);
        }
        Request::Peek { targets, query, patience_seconds } => {
            let targets = parts.hosts.select(targets.as_deref())?;
            parts.questions.peek(&mut parts.hosts, caller, targets, query, patience_seconds, step.now);
        }
        Request::Log { cell, targets, position, text } => {
            let ranks = targets.map(|targets| parts.hosts.select(Some(&targets))).transpose()?;
            let cell = parts.cells.resolve(cell)?;
            if text && ranks.as_ref().is_none_or(|ranks| ranks.len() != 1) {
                let hosts = count(ranks.as_ref().map_or_else(|| parts.hosts.ranks().len(), Ranks::len), "host");
                return Err(Error::usage(format!("the full text is given for one rank at a time, not for {hosts}")));
            }
            parts.history.read_log(step, LogRequest { caller, cell, ranks, from: position, as_text: text })?;
        }
        Request::Comm(comm) => {
            // All hosts get it between the same two cells. One that lacks the widget ignores it.
            parts.widgets.note_from_notebook(&comm);
            parts.care.note_work(step.now);
            let encoded = to_json(&Down::Comm(comm));
            for rank in parts.hosts.ranks().iter() {
                parts.hosts.send_encoded(rank, encoded.clone(), buffers.clone());
            }
            return Ok(done);
        }
    }
    Ok(None)
}

fn run(parts: &mut Parts, step: &mut Step, caller: Caller, run: Run, buffers: Frames) -> Result<()> {
    let follower = Follower { caller, view: run.view, cursor: Cursor::default() };
    if let Some(id) = parts.cells.index().by_request(&run.id) {
        return show(parts, step, id, follower);
    }
    parts.clients.check_never_run(caller, &run, |cell| parts.cells.index().remembers_all_after(cell))?;
    parts.care.check_not_parked()?;
    let targets = parts.hosts.select(run.targets.as_deref())?;
    check_streamed(&run, &buffers)?;
    let Run { id: request, task, stop_on_failure, input, in_notebook, now, guard, streamed, plot, .. } = run;
    let Owner { client, user } = parts.clients.owner(caller);
    let submission = Submission {
        request,
        client,
        user,
        task,
        targets,
        stop_on_failure,
        input,
        init: false,
        in_notebook,
        now,
        guard,
        chore: false,
        plot,
    };
    let id = parts.cells.submit(step, &parts.hosts, submission, buffers)?;
    parts.cells.stream(id, streamed);
    show(parts, step, id, follower)
}

fn check_streamed(run: &Run, buffers: &Frames) -> Result<()> {
    let Some(sizes) = &run.streamed else { return Ok(()) };
    let total = sizes.iter().try_fold(0_u64, |sum, size| sum.checked_add(*size));
    if !buffers.is_empty() || !matches!(run.task, Task::Call { .. }) {
        return Err(Error::usage("only a call with no other buffers can stream data"));
    } else if sizes.len() > BUFFER_COUNT_LIMIT || !total.is_some_and(|total| (1..=MOST_STREAMED).contains(&total)) {
        return Err(Error::usage(format!(
            "a call streams from 1 byte to 16 TiB, in at most {BUFFER_COUNT_LIMIT} buffers"
        )));
    }
    Ok(())
}

fn follow(parts: &mut Parts, step: &mut Step, cell: Option<CellId>, follower: Follower) -> Result<Option<Reply>> {
    let (cells, cursor) = (&parts.cells, &follower.cursor);
    // A client that has had the end only comes for late output. That is not worth a long read, nor a second end from a
    // log that has lost the first.
    if cursor.ended && cell.is_some_and(|id| cells.is_open(id) || is_costly_to_recall(cells, id)) {
        return Ok(Some(Reply::Done {}));
    }
    if !cursor.request.is_empty() && cells.index().by_request(&cursor.request) != cell {
        return Err(Error::new("the controller no longer knows how the cell ended: its log has lost it")
            .hint("it may have run; `tpukernel status` shows whether the hosts are still busy"));
    }
    let id = cells.resolve(cell)?;
    show(parts, step, id, follower).map(|()| None)
}

fn show(parts: &mut Parts, step: &mut Step, id: CellId, follower: Follower) -> Result<()> {
    if parts.cells.get(id).is_none() {
        return parts.history.recall(step, &parts.cells, id, follower);
    }
    parts.view(|viewers, scene| viewers.add(step, scene, id, follower));
    Ok(())
}

fn restart(parts: &mut Parts, step: &mut Step, by: Owner, has_consent: bool, kept_after: Option<CellId>) -> Result<()> {
    parts.care.check_not_parked()?;
    parts.hosts.check_restartable()?;
    let last = parts.cells.index().last_shown().unwrap_or(0);
    kept_after.map(|cell| keeping::check_nothing_since(cell, last)).transpose()?;
    if !has_consent {
        let work = parts.ipyparallel.work(&parts.hosts, step.now);
        sharing::check_restart(&by, &sharing::at_stake(&parts.cells, &parts.hosts, step.now), work, step.now)?;
    }
    let restart = Restart { by, after: parts.cells.index().last_id(), keeps: kept_after.is_some() };
    parts.cells.note_restart(step, &restart);
    parts.sharing.note_restart(step.journal, restart);
    parts.restart_hosts(step, kept_after.is_some());
    Ok(())
}
