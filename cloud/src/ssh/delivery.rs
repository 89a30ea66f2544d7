//! Getting the runtime, and the wheelhouse if there is one, onto every host.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::process::Child;
use tpukernel_base::{Context, Error, Result, random_hex};
use tpukernel_deploy::Runtime;
use tpukernel_deploy::packages::Wheelhouse;
use tpukernel_deploy::upload::{CHUNK, Upload, despite_cuts};
use tpukernel_slice::Progress;

use super::parallel::{all, on_each};
use super::remote::{AT_ONCE, Input, Remote, own_lines};
use super::survey::{DIGEST, FolderSurvey};
use crate::agent::folder::{BINARY, ID, WHEELS};
use crate::agent::requests::{Request, SharedFile, read_reply};

/// How many take the files from one host at a time. Three rounds reach 64 hosts.
const FAN_OUT: usize = 3;

pub fn read_wheelhouse(folder: &Path) -> Result<Wheelhouse> {
    Wheelhouse::read(folder, "ipython cloudpickle")
}

/// A file that each rank's folder must hold.
pub struct HostFile {
    name: &'static str,
    content: Upload,
}

impl HostFile {
    pub fn runtime(runtime: &Runtime) -> Result<Self> {
        Ok(Self { name: BINARY, content: Upload::of_bytes(&runtime.binary)? })
    }

    pub fn wheelhouse(folder: &Path) -> Result<Self> {
        Ok(Self { name: WHEELS, content: read_wheelhouse(folder)?.pack()? })
    }

    fn is_in(&self, folder: &FolderSurvey) -> bool {
        folder.digests.get(self.name) == Some(&self.content.sha256)
    }

    /// A script that claims the folder for the slice, and keeps what `source` prints if that is this file. A copy that
    /// is cut short is never used.
    fn receive(&self, remote: Remote<'_>, source: &str) -> String {
        let (name, digest, id) = (self.name, &self.content.sha256, remote.id);
        // Another `up` of this slice may have finished the copy, and removed what had arrived.
        let was_overtaken = format!(r#"{} && digest {name} 2>/dev/null | grep -q ^{digest}"#, remote.holds_slice());
        let steps = [
            format!(r#"{DIGEST}; umask 077; mkdir -p "$d" && cd "$d""#),
            format!("{{ [ -e {ID} ] || echo {id} > {ID}; }}"),
            format!("{{ {} || {{ echo another slice has just taken its name >&2; false; }}; }}", remote.holds_slice()),
            format!("{source} > part.$$"),
            format!("{{ digest part.$$ | grep -q ^{digest} || {{ echo the copy arrived damaged >&2; false; }}; }}"),
            format!(r#"chmod 700 part.$$ && mv -f part.$$ {name} || {{ rm -f "$d/part.$$"; {was_overtaken}; }}"#),
        ];
        steps.join(" && ")
    }

    /// What has arrived stays in a file of its own until all has. Its writers put the same bytes in the same places, so
    /// one that a cut has left behind does no harm.
    pub async fn upload(&self, remote: Remote<'_>, show: &(dyn Fn(&str) + Sync)) -> Result<()> {
        let (arrived, size) = (&format!(r#""$d/arrived.{}""#, self.content.sha256), self.content.size);
        despite_cuts(|| async move {
            let has = remote.run(&format!("[ ! -f {arrived} ] || wc -c < {arrived}"), Input::Bytes(b"")).await?;
            let offset = self.content.offset_after(&has);
            let source = format!(
                r#"{{ why=$(dd of={arrived} bs={CHUNK} seek={} conv=notrunc 2>&1) || {{ echo "$why" | head -n 1 >&2; rm -f {arrived}; false; }}; }} && [ $(wc -c < {arrived}) -ge {size} ] && {{ cat {arrived}; rm -f {arrived}; }}"#,
                offset / CHUNK as u64
            );
            remote.run(&self.receive(remote, &source), Input::Upload(&self.content, offset, show)).await.map(drop)
        })
        .await
    }

    fn shared(&self) -> SharedFile {
        SharedFile { name: self.name.into(), sha256: self.content.sha256.clone() }
    }

    async fn fetch(&self, remote: Remote<'_>, from: SocketAddr, key: &str) -> Result<()> {
        if self.name != BINARY {
            return remote.ask(&Request::Fetch { from, key: key.into(), file: self.shared() }).await;
        }
        let (tcp, digest) = (format!("/dev/tcp/{}/{}", from.ip(), from.port()), &self.content.sha256);
        // The first connection finds out quickly whether a firewall is in the way. Under sshd, bash reads ~/.bashrc
        // even for -c, and what that prints must stay out of the copy.
        let source = format!(
            r#"{{ timeout 5 bash --norc -c ": <{tcp}" >&2 && timeout 300 bash --norc -c "exec 3<>{tcp}; echo {digest} >&3; cat <&3 >&4" 4>&1 >&2; }}"#
        );
        remote.run(&self.receive(remote, &source), Input::Bytes(b"")).await.map(drop)
    }
}

/// A host's offer to others. It ends when this is dropped.
struct Offer {
    _ssh: Child,
    address: SocketAddr,
}

impl Offer {
    async fn open(host: Remote<'_>, at: SocketAddr, key: &str, files: &[HostFile]) -> Result<Self> {
        let request =
            Request::Share { at, key: key.into(), files: files.iter().map(HostFile::shared).collect() }.line()?;
        let mut ssh = host.spawn(&["-T", "-o", "ClearAllForwardings=yes"], &host.answer_script()?)?;
        let ended = || Error::new("ssh ended");
        ssh.stdin.as_mut().ok_or_else(ended)?.write_all(&request).await.context("ssh ended")?;
        let reply = own_lines(&mut ssh).await.ok_or_else(ended)?.next_line().await.context("ssh ended")?;
        Ok(Self { address: SocketAddr::new(at.ip(), read_reply(&reply.ok_or_else(ended)?)?), _ssh: ssh })
    }
}

/// Sends what is missing to the first host. In each round, every host that has it all then hands it to a few more,
/// and any that can't fetch it gets it from this machine. `folders` and the hosts' private `addresses` are by rank.
pub async fn deliver<'a>(
    remotes: &[Remote<'a>],
    folders: &[FolderSurvey],
    files: &[HostFile],
    addresses: &[Option<SocketAddr>],
    progress: &dyn Progress,
) -> Result<()> {
    let lacking = |remote: Remote| {
        let folder = &folders[remote.rank as usize];
        Vec::from_iter(files.iter().filter(|file| !file.is_in(folder)))
    };
    let Some((&first, others)) = remotes.split_first() else { return Ok(()) };
    for file in lacking(first) {
        let show = |so_far: &str| progress.step(&format!("copying the runtime to {}: {so_far}", first.name()));
        file.upload(first, &show).await.map_err(|error| first.blame("copy the runtime to", error))?;
    }
    let mut waiting = Vec::from_iter(others.iter().copied().filter(|remote| !lacking(*remote).is_empty()));
    let (key, has_told) = (&random_hex(32), &AtomicBool::new(false));
    let (mut offers, mut holders) = (Vec::new(), if waiting.len() > 1 { vec![first] } else { Vec::new() });
    while !waiting.is_empty() {
        let sources = holders.drain(..).filter_map(|holder| Some((holder, addresses[holder.rank as usize]?)));
        let needed = waiting.len().div_ceil(FAN_OUT).min(AT_ONCE).saturating_sub(offers.len());
        offers.extend(join_all(sources.take(needed).map(|(holder, at)| Offer::open(holder, at, key, files))).await);
        let takers =
            if has_told.load(Ordering::Relaxed) || offers.is_empty() { usize::MAX } else { offers.len() * FAN_OUT };
        holders = waiting.drain(..takers.min(waiting.len())).collect();
        let (offers, takers) = (&offers, &holders);
        let supply = |remote: Remote<'a>| async move {
            let place = takers.iter().position(|taker| taker.rank == remote.rank).unwrap_or(0);
            for file in lacking(remote) {
                if let Some(offer) = place.checked_rem(offers.len()).map(|at| &offers[at]) {
                    let fetched =
                        async { file.fetch(remote, offer.as_ref().map_err(Error::clone)?.address, key).await };
                    let Err(cause) = fetched.await else { continue };
                    if !has_told.swap(true, Ordering::Relaxed) {
                        progress.note(&format!(
                            "{} can't fetch the runtime from another host, so it is sent from here, which is slower: {}",
                            remote.name(),
                            cause.message
                        ));
                    }
                }
                file.upload(remote, &|_| {}).await?;
            }
            Ok(())
        };
        all("copy the runtime to", takers, on_each(takers, "copying the runtime", progress, supply).await)?;
    }
    Ok(())
}
