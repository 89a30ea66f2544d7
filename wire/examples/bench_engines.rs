//! For the benchmark only: many engines in one process that speak the protocol but run no Python. Each answers every
//! cell with one line.
//!
//! Usage: `bench_engines ENGINE_FILE COUNT`

use std::path::Path;

use tpukernel_base::{Context, Error, Rank, Result, process, random_hex};
use tpukernel_wire::link::{Link, Received};
use tpukernel_wire::protocol::{
    self, Down, Event, Hello, Life, Outcome, Registration, RegistrationReply, Stream, Up, Vitals, Worker,
};
use tpukernel_wire::zmtp::Socket;
use tpukernel_wire::{ConnectionFile, Session, to_json};

fn registration(rank: Rank) -> Registration {
    let uuid = random_hex(16);
    let worker =
        Worker { incarnation: 1, uuid: uuid.clone(), pid: None, life: Life::Ready, fresh: false, python: None };
    let hello = Hello {
        vitals: Default::default(),
        version: protocol::VERSION,
        engine: random_hex(8),
        hostname: format!("host-{rank}"),
        process: None,
        pid_namespace: None,
        worker,
        link: None,
        received: 0,
        holding: None,
        busy: false,
        last_cell: 0,
    };
    Registration { uuid, id: Some(rank), tpukernel: Some(hello) }
}

async fn engine(file: ConnectionFile, rank: Rank) -> Result<()> {
    let cut = || Error::new(format!("rank {rank} was cut off"));
    let (mut socket, session) = (Socket::connect(&file).await?, Session::new(file.key));
    socket.send(session.message("registration_request", None, &registration(rank)));
    let reply = socket.receive().await.context("bad reply")?.ok_or_else(cut)?.content();
    let reply: RegistrationReply = reply.context("bad reply")?;
    let mut link = Link::default();
    link.resume(reply.tpukernel.ok_or_else(|| Error::new(reply.evalue))?.ticket, 0);
    let mut beat = tokio::time::interval(protocol::HEARTBEAT);
    loop {
        let message = tokio::select! {
            _ = beat.tick() => link.heartbeat(&session, to_json(&Up::Vitals(Vitals::default()))),
            message = socket.receive() => {
                let received = link.receive(message.context("bad message")?.ok_or_else(cut)?);
                if let Received::Item(item) = received.context("bad message")?
                    && let Ok(Down::Run(order)) = item.content()
                {
                    let events = vec![Event::Stream(Stream::Stdout, "hello\n".into()), Event::Done(Outcome::Ok(None))];
                    link.push(to_json(&Up::Report { cell: order.cell, events }), Vec::new());
                }
                link.poll(&session)
            }
        };
        message.into_iter().for_each(|message| socket.send(message));
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, file, count] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::usage("usage: bench_engines ENGINE_FILE COUNT"));
    };
    process::raise_file_limit();
    let (file, count) = (ConnectionFile::read(Path::new(file))?, count.parse().context("bad count")?);
    let engines = (0..count).map(|rank| tokio::spawn(engine(file.clone(), rank)));
    futures::future::select_all(engines).await.0.context("an engine failed")?
}
