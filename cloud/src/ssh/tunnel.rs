//! The controller's ports on this machine's loopback, through one SSH connection that is made again when it drops.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tpukernel_base::{Context, Error, ErrorKind, Result, files};
use tpukernel_deploy::forward::{self, Forwarder};
use tpukernel_deploy::runtime::content_id;
use tpukernel_slice::Record;

use super::refusal::{Cause, Refusal};
use super::remote::own_lines;
use super::settings::Settings;

/// How long a login on a terminal may take, where a start-up file may open a shell or tmux that never ends. It is
/// longer than ssh waits for a connection.
const LOGIN_LIMIT: Duration = Duration::from_secs(20);

/// The controller's own client file, as it is on the first host.
fn remote_file(record: &Record) -> PathBuf {
    record.dir.join("security/controller.json")
}

fn read_remote_file(record: &Record) -> Result<Vec<u8>> {
    files::read_if_present(&remote_file(record))?.ok_or_else(|| {
        Error::of(ErrorKind::Unreachable, format!("the slice `{}` did not finish starting", record.name))
            .hint("run `tpukernel up` again, or remove it with `tpukernel down`")
    })
}

/// Makes the next [`open`] lead to the controller that wrote `client_file`.
pub fn aim(record: &Record, client_file: &str) -> Result<()> {
    files::write_private(&remote_file(record), client_file)
}

/// Whether the tunnel leads anywhere, which it may not after the laptop slept or changed networks. Through a live one,
/// the controller answers the first byte of a greeting or the first host closes the connection.
async fn answers(record: &Record) -> Result<bool> {
    let file = files::read_if_present(&record.connection_file())?.unwrap_or_default();
    let port = serde_json::from_slice::<Value>(&file).map(|mut file| file["registration"].take());
    let Ok(port) = port.and_then(serde_json::from_value::<u16>) else { return Ok(false) };
    let Ok(mut connection) = TcpStream::connect(("127.0.0.1", port)).await else { return Ok(false) };
    Ok(tokio::time::timeout(Duration::from_secs(3), async {
        connection.write_u8(0xff).await.and(connection.read_u8().await)
    })
    .await
    .is_ok())
}

/// Returns once the tunnel is open, or with the reason why an attempt to open it has just failed.
pub async fn open(record: &mut Record) -> Result<()> {
    let target = content_id(&read_remote_file(record)?);
    if forward::is_open(record)? && !answers(record).await? {
        forward::stop(record);
    }
    forward::open(record, &target).await
}

pub async fn keep_open(record: &Record) -> Result<()> {
    let mut terminated = signal(SignalKind::terminate()).context("can't handle signals")?;
    tokio::select! {
        outcome = reconnect(record) => outcome,
        // Dropping the other branch ends ssh, which would otherwise keep the ports.
        _ = terminated.recv() => Ok(()),
    }
}

async fn reconnect(record: &Record) -> Result<()> {
    let file = read_remote_file(record)?;
    let (mut forwarder, mut logged) = (Forwarder::begin(record, &content_id(&file))?, None);
    let mut with_terminal = true;
    // A later `up` may have found the first host at another address, or by another way.
    while let Some(record) = &record.home().load(&record.name)? {
        let mut outcome = connect(record, &file, &mut forwarder, with_terminal).await;
        if with_terminal && matches!(outcome, Err(Refusal { cause: Cause::NoTerminal | Cause::Shell, .. })) {
            outcome = connect(record, &file, &mut forwarder, false).await;
            with_terminal = outcome.is_err();
        }
        match outcome {
            Ok(()) => {
                eprintln!("{} the tunnel closed", chrono::Utc::now().format("%FT%TZ"));
                forwarder.report_connecting()?;
                logged = None;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            Err(Refusal { error, .. }) => {
                if logged.replace(error.clone()).as_ref() != Some(&error) {
                    eprintln!("{} {}", chrono::Utc::now().format("%FT%TZ"), error.message);
                }
                forwarder.report_failure(&error)?;
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
        }
    }
    Ok(())
}

/// Holds one connection until it ends. It fails if the tunnel never opened.
async fn connect(record: &Record, file: &[u8], forwarder: &mut Forwarder, with_terminal: bool) -> Result<(), Refusal> {
    #[derive(serde::Deserialize)]
    struct Listening {
        interface: String,
    }
    let Listening { interface } =
        serde_json::from_slice(file).context("the controller's connection file is damaged")?;
    let ip = interface.trim_start_matches("tcp://").trim_matches(['[', ']']);
    // The listeners close here, for ssh to open them.
    let (mut local_ports, mut forwards) = (Vec::new(), Vec::new());
    for tunnel in forward::localise(record, file)? {
        forwards.push(format!("-L127.0.0.1:{}:[{ip}]:{}", tunnel.local, tunnel.remote));
        local_ports.push(tunnel.local);
    }
    // A terminal makes both ends send small packets at once, where they would hold each back for up to 40 ms.
    let terminal = if with_terminal { "-tt" } else { "-T" };
    // The ports must not depend on the user's own forwards.
    let mut flags = vec![terminal, "-enone", "-oExitOnForwardFailure=no", "-oClearAllForwardings=no"];
    // A dead connection must be replaced well within the minute for which clients try again.
    flags.extend(["-oServerAliveInterval=5", "-oServerAliveCountMax=3", "-oConnectTimeout=15"]);
    flags.extend(forwards.iter().map(String::as_str));
    let settings: Settings = record.settings()?;
    let first = settings.remote(&record.name, 0)?;
    let mut ssh = first.spawn(&flags, "exec cat >/dev/null")?;
    let stderr = ssh.stderr.take().ok_or_else(|| Error::new("ssh has no standard error"))?;
    let complaints = async {
        let (mut lines, mut printed) = (BufReader::new(stderr).split(b'\n'), String::new());
        while let Some(line) = lines.next_segment().await.context("can't read what ssh prints")? {
            printed = format!("{}\n{}", last_lines(&printed), String::from_utf8_lossy(&line));
            let line = String::from_utf8_lossy(line.trim_ascii_end());
            let lost_port = local_ports.iter().any(|port| line.ends_with(&format!("cannot listen to port: {port}")));
            if lost_port || line.contains("open failed: administratively prohibited") {
                let error = Error::of(ErrorKind::Unreachable, line).hint("the host's sshd must allow TCP forwarding");
                return Err(Refusal::from(first.blame("forward the controller's ports from", error)));
            }
        }
        Ok(printed)
    };
    let opening = async {
        let output = tokio::select! {
            output = own_lines(&mut ssh) => output,
            () = tokio::time::sleep(LOGIN_LIMIT), if with_terminal => {
                return Err(Refusal { error: Error::new("the login does not end"), cause: Cause::Shell });
            }
        };
        output.iter().try_for_each(|_| forwarder.report_open())?;
        Ok(output)
    };
    let outcome = tokio::try_join!(complaints, opening);
    if outcome.is_err() {
        // The next try needs its ports.
        ssh.kill().await.context("can't end ssh")?;
    }
    let (printed, None) = outcome? else { return Ok(()) };
    let status = ssh.wait().await.context("can't wait for ssh")?;
    let Refusal { error, cause } = Refusal::of(first.host, "", &printed, status.code());
    Err(Refusal { error: first.blame("reach the controller on", error), cause })
}

/// With their carriage returns, which tell ssh's own lines from others.
fn last_lines(printed: &str) -> &str {
    printed.rmatch_indices('\n').nth(30).map_or(printed, |(at, _)| &printed[at..])
}
