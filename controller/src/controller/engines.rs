//! Takes engines in, and hands what comes over their links to the part that it is for.

use tpukernel_base::Rank;
use tpukernel_wire::protocol::{Registration, RegistrationReply};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Message, WireError};

use super::parts::Parts;
use crate::hosts::{FromHost, Refusal, check_engine_version};
use crate::io::Step;

pub fn register(parts: &mut Parts, step: &mut Step, peer: PeerId, request: &Message) -> Result<(), WireError> {
    let mut reply = RegistrationReply { hb_period: parts.settings.ping.as_millis() as u64, ..Default::default() };
    let joined = match check_engine_version(request) {
        Ok(()) => join(parts, step, peer, request.content()?, &mut reply),
        refusal => refusal,
    };
    match joined {
        Ok(()) => reply.status = "ok".into(),
        Err(Refusal { ename, evalue }) => {
            parts.throttle.warn(step.now, format_args!("refused an engine: {evalue}"));
            (reply.status, reply.ename, reply.evalue) = ("error".into(), ename.into(), evalue);
        }
    }
    step.io.send(peer, parts.session.reply("registration_reply", request, &reply).into_frames());
    Ok(())
}

fn join(
    parts: &mut Parts,
    step: &mut Step,
    peer: PeerId,
    asking: Registration,
    reply: &mut RegistrationReply,
) -> Result<(), Refusal> {
    let Registration { uuid, id, tpukernel: hello } = asking;
    if let Some(rank) = id {
        parts.hosts.check_process(step, rank);
        parts.pass_events_on(step);
    }
    let Some(hello) = hello else {
        reply.id = parts.route(step, |router, world| router.join(world, uuid, id))?;
        return Ok(());
    };
    reply.id = parts.hosts.admit(id, Some(&hello.engine))?;
    reply.tpukernel = parts.hosts.join(step, peer, reply.id, id.is_some(), hello);
    parts.care.greet(&mut parts.hosts, reply.id);
    Ok(())
}

pub fn take_link_message(parts: &mut Parts, step: &mut Step, peer: PeerId, message: Message) -> Result<(), WireError> {
    let logged_before = step.journal.end();
    let taken = parts.hosts.receive(step, peer, message).and_then(|received| match received {
        Some((rank, message)) => take_from_host(parts, step, rank, message),
        None => Ok(()),
    });
    parts.pass_events_on(step);
    if step.journal.end() != logged_before {
        parts.hosts.await_log(step, peer);
    }
    taken
}

fn take_from_host(parts: &mut Parts, step: &mut Step, rank: Rank, message: FromHost) -> Result<(), WireError> {
    match message {
        FromHost::Report { cell, seq, events, buffers } => parts.take_report(step, cell, rank, seq, events, buffers),
        FromHost::Answer { question, answer, buffers } => {
            parts.may_advance |= parts.care.take_answer(question, rank, &answer);
            parts.may_advance |= parts.questions.take_answer(question, rank, answer, buffers);
        }
        FromHost::Comm { cell, comm, buffers } => {
            let owner = parts.cells.index().get(cell).map(|indexed| indexed.summary.owner.client.as_str());
            if let Some(client) = parts.widgets.take(rank, cell, owner, &comm) {
                parts.clients.pass_from_widget(step, &client, comm, buffers);
            }
        }
        FromHost::Steps(report) => parts.guard.take_report(&parts.hosts, rank, report, step.now),
        FromHost::Fetched { cell, bytes, failed } => {
            parts.carry(|transfers, scene| transfers.take_report(scene, rank, cell, bytes, failed, step.now));
        }
        FromHost::Relay(channel, message) => {
            return parts.route(step, |router, world| router.take_from_engine(world, Some(rank), channel, message));
        }
    }
    Ok(())
}
