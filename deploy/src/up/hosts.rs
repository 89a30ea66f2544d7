//! Waiting until every host has joined, and saying why some have not.

use std::time::{Duration, Instant};

use tpukernel_base::{Error, ErrorKind, Ranks, Result, fold_equal, text};
use tpukernel_client::Client;
use tpukernel_protocol::{HostState, Status};
use tpukernel_slice::Progress;

use crate::Slice;

const DIAGNOSE_EVERY: Duration = Duration::from_secs(1);

fn dead_hosts(status: &Status) -> Option<Error> {
    // A host whose engine has gone is on its way back.
    let dead = status.hosts.iter().filter(|host| host.state == HostState::Dead && host.engine_pid.is_some());
    let groups = fold_equal(dead.map(|host| (host.rank, host.reason.clone().unwrap_or_default())));
    let lines: Vec<String> = groups.iter().map(|(ranks, reason)| format!("{} {reason}", ranks.label())).collect();
    (!lines.is_empty()).then(|| {
        Error::new(format!("Python is not running on every host:\n{}", text::indent(&lines.join("\n"))))
            .hint("a host needs Python 3.10+ with IPython 8+; on a running slice, `tpukernel restart` tries again")
    })
}

/// The `timeout` counts from `began`.
pub(super) async fn wait_for_hosts(
    Slice { record, backend }: &Slice,
    began: Instant,
    timeout: Option<Duration>,
    progress: &dyn Progress,
) -> Result<Status> {
    let started = Instant::now();
    let (mut client, mut looked, mut told) = (None, started, None);
    let mut was_awake = false;
    loop {
        if client.is_none() {
            match Client::connect(&record.connection_file()).await {
                Ok(connected) => client = Some(connected),
                Err(error) if error.kind == ErrorKind::Incompatible => return Err(error),
                // The controller is still starting. If it isn't, the backend says why.
                Err(_) => {}
            }
        }
        let status = match &client {
            Some(client) => {
                tokio::time::timeout(Duration::from_secs(10), client.status()).await.ok().and_then(Result::ok)
            }
            None => None,
        };
        let hosts = status.iter().flat_map(|status| &status.hosts);
        let ready = hosts.filter(|host| matches!(host.state, HostState::Idle | HostState::Busy)).map(|host| host.rank);
        let missing = Ranks::all(record.hosts).without(&ready.collect());
        progress.step(&format!("{}/{} hosts ready", record.hosts as usize - missing.len(), record.hosts));
        was_awake |= status.as_ref().is_some_and(|status| !status.care.is_parked);
        match status {
            Some(status) if was_awake && status.care.is_parked => {
                return Err(Error::new(format!("{} did not join before the idle timeout", missing.named()))
                    .hint("the hosts that had come were given back; `tpukernel up` asks for all of them again"));
            }
            Some(status) if missing.is_empty() => return Ok(status),
            // Wait for the others too, so that the error names all that fail.
            Some(status)
                if started.elapsed() > 10 * DIAGNOSE_EVERY
                    || status.hosts.iter().all(|host| host.state != HostState::Starting) =>
            {
                dead_hosts(&status).map_or(Ok(()), Err)?;
            }
            Some(_) => {}
            None => client = None,
        }
        if looked.elapsed() >= DIAGNOSE_EVERY {
            if record.dir.try_exists().is_ok_and(|exists| !exists) {
                return Err(Error::new(format!("the slice `{}` was stopped while it was starting", record.name)));
            }
            let diagnosis = backend.diagnose(record, &missing).await;
            match &diagnosis {
                Some(diagnosis) if diagnosis.fatal => return Err(diagnosis.error.clone()),
                Some(new) if diagnosis != told => progress.note(&format!("waiting: {}", new.error)),
                _ => {}
            }
            (told, looked) = (diagnosis, Instant::now());
        }
        if let Some(timeout) = timeout.filter(|timeout| began.elapsed() >= *timeout) {
            let cause = told.map(|diagnosis| format!(": {}", diagnosis.error.message)).unwrap_or_default();
            return Err(Error::new(format!("{} did not join in {}{cause}", missing.named(), text::duration(timeout)))
                .hint("`tpukernel up` goes on waiting, `logs --engine RANK` shows a host's log, and `down` gives up"));
        }
        // A status has a part for each host, and on Kubernetes it passes through the API server.
        let longest = (Duration::from_millis(5) * record.hosts).max(Duration::from_millis(200));
        tokio::time::sleep((started.elapsed() / 20).clamp(Duration::from_millis(10), longest)).await;
    }
}
