//! Copying the runtime and the wheelhouse to the volume, through the hub's pod. `pod/volume.py` receives them.

use std::path::Path;

use kube::api::AttachParams;
use tpukernel_base::{Error, ErrorKind, Result, text};
use tpukernel_deploy::Runtime;
use tpukernel_deploy::packages::Wheelhouse;
use tpukernel_deploy::upload::{CHUNK, Member, STALL, Upload, despite_cuts};
use tpukernel_slice::Progress;

use crate::api::Api;
use crate::settings::{Settings, Spec};
use crate::{exec, pods};

static PACKAGE: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/package.rs"));

const KERNELSPEC: &[u8] = include_bytes!("../../notebook-ext/data/data/share/jupyter/kernels/tpukernel/kernel.json");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Archive {
    Runtime,
    Wheelhouse,
}

impl Archive {
    /// As `pod/boot.py` spells it.
    fn name(self) -> &'static str {
        match self {
            Self::Runtime => "runtime",
            Self::Wheelhouse => "wheelhouse",
        }
    }
}

/// The archive that a line of the hub's log asks for.
pub fn asked_for(line: &str) -> Option<Archive> {
    let name = line.strip_prefix("waiting for `tpukernel up` to send the ")?;
    [Archive::Runtime, Archive::Wheelhouse].into_iter().find(|archive| archive.name() == name)
}

fn wheelhouse(folder: &Path) -> Result<Wheelhouse> {
    Wheelhouse::read(folder, "ipython cloudpickle jupyterlab")
}

pub fn wheelhouse_id(folder: &Path) -> Result<String> {
    wheelhouse(folder)?.id()
}

fn pack_runtime(binary: &[u8]) -> Result<Upload> {
    let others = [("bin/tpukernel", binary), ("jupyter/kernels/tpukernel/kernel.json", KERNELSPEC)];
    Upload::archive(others.iter().chain(PACKAGE).map(|(name, content)| Member::Bytes { name, content }))
}

/// Packs the archive, if this machine's files are still what the slice was planned with.
fn pack(Settings { spec, launch, .. }: &Settings, archive: Archive) -> Result<Upload> {
    match (archive, &launch.wheelhouse) {
        (Archive::Runtime, _) => {
            let runtime = Runtime::load(launch.runtime.as_deref())?;
            if spec.runtime.as_ref() == Some(&runtime.id) {
                return pack_runtime(&runtime.binary);
            }
        }
        (Archive::Wheelhouse, Some(folder)) if spec.wheelhouse == Some(wheelhouse_id(folder)?) => {
            return wheelhouse(folder)?.pack();
        }
        (Archive::Wheelhouse, _) => {}
    }
    Err(Error::new(format!("the volume lacks the slice's {}, and this machine has another", archive.name()))
        .hint("run `tpukernel down`, then `up` again"))
}

/// The hub uses nothing until all of it has arrived.
pub async fn send(api: &Api, settings: &Settings, archive: Archive, progress: &dyn Progress) -> Result<()> {
    let (upload, name) = (pack(settings, archive)?, archive.name());
    despite_cuts(|| send_the_rest(api, &settings.spec, name, &upload, progress))
        .await
        .map_err(|error| error.during(format_args!("can't copy the {name} to the volume")))
}

async fn send_the_rest(api: &Api, spec: &Spec, name: &str, upload: &Upload, progress: &dyn Progress) -> Result<()> {
    let pod = spec.hub_pod();
    let has = exec::run(api, &pod, pods::INSTALL, &pods::boot(spec, &["arrived", name, &upload.sha256])).await?;
    let offset = upload.offset_after(&String::from_utf8_lossy(&has.stdout));
    let command = pods::boot(spec, &["receive", name, &upload.sha256, &offset.to_string(), &upload.size.to_string()]);
    let options = AttachParams::default().container(pods::INSTALL).stdin(true).max_stdin_buf_size(CHUNK);
    let mut process = exec::attach(api, &pod, &command, options).await?;
    let mut input = process.stdin().ok_or_else(|| Error::new("the hub takes no input"))?;

    let feed = async {
        let show = |so_far: &str| progress.step(&format!("copying the {name} to the volume: {so_far}"));
        upload.send(offset, &mut input, show).await?;
        tokio::time::sleep(STALL).await;
        Err(Error::of(ErrorKind::Unreachable, "the hub did not confirm it"))
    };
    let outcome = tokio::select! { failure = feed => failure, output = exec::finish(&pod, &mut process) => output };
    match outcome.map_err(|error| error.hint("running `up` again carries on"))? {
        output if output.exit_code == 0 => Ok(()),
        // The hub's own failures end with a hint.
        output => Err(Error::new(text::last_lines(&String::from_utf8_lossy(&output.stderr), 5))),
    }
}
