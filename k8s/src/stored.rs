//! A slice as the cluster has it.

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use serde::Deserialize;
use tpukernel_base::process::whoami;
use tpukernel_base::{Error, ErrorKind, Result, text};
use tpukernel_slice::Record;
use tpukernel_slice::record::first_protocol;

use crate::api::Api;
use crate::fields::{MetaFields, PodFields};
use crate::labels::{OWNER, PINNED_IMAGE, PROTOCOL, STARTED};
use crate::parking;
use crate::pods::{CONTROLLER, ENGINE};
use crate::secrets::{INIT_FILE, Secrets};
use crate::settings::{FORMAT, Launch, SPEC_FILE, Spec, object_name};

/// What its ConfigMap says.
#[derive(Debug, Clone)]
pub struct Stored {
    pub spec: Spec,
    pub owner: Option<String>,
    pub protocol: u32,
    /// The image by its digest, once a node has said what the tag means.
    pub pinned_image: Option<String>,
    /// Its hub has been ready with these settings.
    pub has_started: bool,
    /// Only format 1 kept the `--init` file here.
    init: Option<String>,
}

impl Stored {
    pub async fn find(api: &Api, name: &str) -> Result<Option<Self>> {
        let map = api.get::<ConfigMap>(&object_name(name)).await?;
        map.filter(|map| map.metadata.is_ours()).as_ref().map(Self::read).transpose()
    }

    /// Fails unless the cluster still has this very slice.
    pub async fn require(api: &Api, spec: &Spec) -> Result<Self> {
        Self::find(api, &spec.name).await?.filter(|stored| stored.spec.id == spec.id).ok_or_else(|| gone(api, spec))
    }

    pub fn read(map: &ConfigMap) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
            #[serde(default)]
            version: String,
        }
        let (metadata, name) = (&map.metadata, map.metadata.name());
        let damaged = |why: &dyn std::fmt::Display| {
            Error::of(ErrorKind::Damaged, format!("the ConfigMap `{name}` is damaged: {why}"))
                .hint("`tpukernel down` on the machine that started the slice removes it")
        };
        let file = |name: &str| map.data.as_ref().and_then(|files| files.get(name));
        let text = file(SPEC_FILE).ok_or_else(|| damaged(&format_args!("it has no {SPEC_FILE}")))?;
        let Versioned { format, version } = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        if format > FORMAT {
            let message = format!("a newer tpukernel ({version}) made the slice of the ConfigMap `{name}`");
            return Err(Error::of(ErrorKind::Incompatible, message).hint("upgrade tpukernel"));
        }
        let spec: Spec = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        if spec.hosts_per_slice.checked_mul(spec.num_slices).is_none_or(|hosts| hosts == 0) {
            return Err(damaged(&"its number of hosts is impossible"));
        }
        if spec.object_name() != name {
            return Err(damaged(&"it describes another slice"));
        }
        let protocol = metadata.annotation(PROTOCOL).map(str::parse::<u32>).transpose();
        Ok(Self {
            owner: metadata.annotation(OWNER).map(String::from),
            protocol: protocol.map_err(|_| damaged(&"its protocol is not a number"))?.unwrap_or_else(first_protocol),
            pinned_image: metadata.annotation(PINNED_IMAGE).map(String::from),
            has_started: metadata.annotation(STARTED) == Some(&spec.fingerprint()),
            init: file(INIT_FILE).cloned(),
            spec,
        })
    }

    pub fn is_mine(&self) -> bool {
        self.owner == Some(whoami())
    }

    /// Makes `record` say whose slice this is, and what it speaks.
    pub fn describe(&self, record: &mut Record) {
        (record.owner, record.protocol) = (self.owner.clone(), self.protocol);
    }
}

pub fn gone(api: &Api, spec: &Spec) -> Error {
    let message = format!("the slice `{}` was removed from the cluster `{}`", spec.name, api.context);
    Error::of(ErrorKind::NotFound, message)
        .hint(format!("`tpukernel down --name {}` forgets it on this machine", spec.name))
}

/// A stored slice with its Secret and its pods.
pub struct Present {
    pub stored: Stored,
    pub secrets: Secrets,
    pub pods: Vec<Pod>,
    /// It was idle, and has given its hosts back.
    pub is_parked: bool,
}

impl Present {
    pub async fn find(api: &Api, name: &str) -> Result<Option<Self>> {
        let Some(stored) = Stored::find(api, name).await? else { return Ok(None) };
        let (selector, name) = (stored.spec.selector(), stored.spec.object_name());
        let (pods, secret, is_parked) =
            tokio::try_join!(api.list(&selector), api.get::<Secret>(&name), parking::is_parked(api, &stored.spec))?;
        let mut secrets = secret.map(Secrets::read).unwrap_or_default();
        if stored.spec.format == 1 {
            (secrets.pip, secrets.init) = (stored.spec.pip.clone(), stored.init.clone());
        }
        Ok(Some(Self { stored, secrets, pods, is_parked }))
    }

    /// Its controller and an engine run, so it may hold a user's variables. Or it is parked, and they are to come back.
    pub fn is_in_use(&self) -> bool {
        let is_ready = |name| self.pods.iter().filter_map(|pod| pod.container(name)).any(|container| container.ready);
        // While the hub's pod is being replaced, the engines still hold their variables.
        self.is_parked || (is_ready(ENGINE) && (is_ready(CONTROLLER) || self.stored.has_started))
    }

    /// What would have to change to make it the slice that is asked for. It quotes nothing that may be a credential.
    pub fn differences(&self, spec: &Spec, launch: &Launch) -> Vec<String> {
        let mut differences = spec.differences(&self.stored.spec);
        for (name, value) in &launch.env {
            if self.secrets.env.get(name).is_some_and(|old| old != value) {
                differences.push(format!("--env: {name} has another value"));
            }
        }
        if self.secrets.key.is_none() {
            differences.push("its Secret is gone, and with it the key".into());
        } else if self.secrets.pip != launch.pip {
            differences.push("--pip: it has other packages".into());
        }
        differences
    }

    /// The refusal to change a slice that is in use.
    pub fn refusal(&self, differences: &[String]) -> Error {
        let (name, list) = (&self.stored.spec.name, text::indent(&differences.join("\n")));
        let whose = match &self.stored.owner {
            Some(owner) if !self.stored.is_mine() => format!(", which belongs to {owner},"),
            _ => String::new(),
        };
        let (state, command) = if self.is_parked { ("parked after being idle", "up") } else { ("running", "connect") };
        Error::new(format!("the slice `{name}`{whose} is {state}, and changing it would lose its variables:\n{list}"))
            .hint(format!(
                "`tpukernel {command} --name {name}` uses it as it is; after `tpukernel down` it can start afresh"
            ))
    }
}
