//! An environment's settings: what they may be, and the module's variables that follow from them.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tpukernel_base::{Error, Result};
use tpukernel_slice::Shape;

pub const FORMAT: u32 = 1;

/// Where Identity-Aware Proxy's tunnels come from.
const IAP_RANGE: &str = "35.235.240.0/20";
pub const HYPERDISK_ML: &str = "hyperdisk-ml";

/// Each tier with its smallest and largest size in GiB.
const FILESTORE_TIERS: [(&str, u32, u32); 4] =
    [("BASIC_HDD", 1024, 65_433), ("BASIC_SSD", 2560, 65_433), ("ZONAL", 1024, 102_400), ("REGIONAL", 1024, 102_400)];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    #[default]
    Gke,
    TpuVm,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub format: u32,
    pub project: String,
    pub zone: String,
    pub platform: Platform,
    pub slice: String,
    pub topology: Option<String>,
    pub num_slices: u32,
    pub spot: bool,
    pub flex_start: bool,
    /// A file that lacks it keeps its pools as they are.
    pub scale_to_zero: bool,
    pub reservation: Option<String>,
    pub cpu_machine_type: String,
    pub filestore_gib: u32,
    pub filestore_tier: String,
    pub data_disk_gib: u32,
    pub data_disk_type: Option<String>,
    pub data_disk_mib_per_s: Option<u32>,
    pub ssh_from: Vec<String>,
    pub state_bucket: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            format: FORMAT,
            project: String::new(),
            zone: String::new(),
            platform: Platform::Gke,
            slice: String::new(),
            topology: None,
            num_slices: 1,
            spot: false,
            flex_start: false,
            scale_to_zero: false,
            reservation: None,
            cpu_machine_type: "e2-standard-8".into(),
            filestore_gib: 1024,
            filestore_tier: "BASIC_HDD".into(),
            data_disk_gib: 0,
            data_disk_type: None,
            data_disk_mib_per_s: None,
            ssh_from: Vec::new(),
            state_bucket: None,
        }
    }
}

/// What is wrong with one setting.
#[derive(Debug)]
pub struct Fault {
    pub key: &'static str,
    pub error: Error,
}

fn require(holds: bool, key: &'static str, message: impl Into<String>, hint: impl Into<String>) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault { key, error: Error::usage(message).hint(hint) }) }
}

impl Settings {
    pub fn shape(&self) -> Result<Shape> {
        let shape: Shape = self.slice.parse()?;
        match &self.topology {
            Some(topology) => shape.with_topology(topology),
            None => Ok(shape),
        }
    }

    /// Finds what Google would refuse half-way through an `apply`, as far as can be known without asking.
    pub fn check(&self) -> Result<(), Fault> {
        for (key, value) in [("project", &self.project), ("zone", &self.zone), ("slice", &self.slice)] {
            require(!value.is_empty(), key, format!("`{key}` is not set"), format!("add a line {key} = \"...\""))?;
        }
        let project = self.project.split_once(':').filter(|(domain, _)| is_dotted_name(domain));
        let project = project.map_or(&*self.project, |(_, project)| project);
        require(
            is_label(project, 30) && project.len() >= 6,
            "project",
            format!("`{}` is not a project id", self.project),
            "use the id, not the name or the number: `gcloud projects list` shows it",
        )?;
        require(
            is_zone(&self.zone),
            "zone",
            format!("`{}` is not a zone", self.zone),
            "a zone is a region and a letter, such as us-west4-a, or an AI zone such as us-central1-ai1a",
        )?;
        if let Some(bucket) = &self.state_bucket {
            require(
                is_dotted_name(bucket),
                "state_bucket",
                format!("`{bucket}` is not a bucket's name"),
                "name a bucket that exists, without gs:// or a folder",
            )?;
        }
        self.slice.parse::<Shape>().map_err(|error| Fault { key: "slice", error })?;
        let shape = self.shape().map_err(|error| Fault { key: "topology", error })?;
        self.check_capacity()?;
        self.check_filestore()?;
        match self.platform {
            Platform::Gke => self.check_gke(&shape),
            Platform::TpuVm => self.check_tpu_vm(&shape),
        }
    }

    fn check_capacity(&self) -> Result<(), Fault> {
        require(
            (1..=256).contains(&self.num_slices),
            "num_slices",
            format!("an environment has 1 to 256 slices, not {}", self.num_slices),
            "`tpukernel infra destroy --only tpu` stops the TPUs and keeps the rest",
        )?;
        require(
            !self.flex_start || (!self.spot && self.reservation.is_none()),
            "flex_start",
            "flex-start TPUs are neither spot nor from a reservation",
            "choose one of the three",
        )?;
        let Some(reservation) = &self.reservation else { return Ok(()) };
        require(!self.spot, "reservation", "spot TPUs can't come from a reservation", "choose one of the two")?;
        require(
            is_label(reservation, 63),
            "reservation",
            format!("`{reservation}` is not a reservation's name"),
            "`gcloud compute reservations list` shows the project's",
        )
    }

    fn check_filestore(&self) -> Result<(), Fault> {
        let (tier, size) = (&self.filestore_tier, self.filestore_gib);
        let known = FILESTORE_TIERS.iter().find(|(name, ..)| name == tier);
        require(
            known.is_some(),
            "filestore_tier",
            format!("`{tier}` is not a Filestore tier"),
            format!("the tiers are {}", FILESTORE_TIERS.map(|(name, ..)| name).join(", ")),
        )?;
        let Some(&(_, least, most)) = known.filter(|_| size > 0) else { return Ok(()) };
        require(
            (least..=most).contains(&size),
            "filestore_gib",
            format!("Filestore's tier {tier} holds {least} to {most} GiB, not {size}"),
            "choose a size in that range, or 0 for no Filestore",
        )?;
        let step = if size < 10_240 { 256 } else { 2560 };
        require(
            tier.starts_with("BASIC") || size.is_multiple_of(step),
            "filestore_gib",
            format!("Filestore's tier {tier} grows in steps of {step} GiB, and {size} is not one"),
            format!("the next is {}", size.next_multiple_of(step)),
        )
    }

    fn check_gke(&self, shape: &Shape) -> Result<(), Fault> {
        let as_tpu_vm = "choose TPU VMs (--tpu-vm, or platform = \"tpu-vm\")";
        require(
            shape.machine_type().is_some(),
            "slice",
            format!("GKE doesn't offer {}", shape.name()),
            format!("{as_tpu_vm}, or a slice of v3 or later"),
        )?;
        require(
            is_label(&self.cpu_machine_type, 63) && self.cpu_machine_type.contains('-'),
            "cpu_machine_type",
            format!("`{}` is not a machine type", self.cpu_machine_type),
            "the default is e2-standard-8",
        )?;
        let for_tpu_vms = [
            ("data_disk_gib", "a data disk", self.data_disk_gib > 0),
            ("data_disk_type", "a data disk", self.data_disk_type.is_some()),
            ("data_disk_mib_per_s", "a data disk", self.data_disk_mib_per_s.is_some()),
            ("ssh_from", "SSH access", !self.ssh_from.is_empty()),
        ];
        for_tpu_vms.into_iter().try_for_each(|(key, what, set)| {
            require(!set, key, format!("{what} is for TPU VMs, not GKE"), format!("leave it out, or {as_tpu_vm}"))
        })
    }

    fn check_tpu_vm(&self, shape: &Shape) -> Result<(), Fault> {
        let on_gke = "use GKE (no --tpu-vm, or platform = \"gke\")";
        require(shape.family.name != "tpu7x", "slice", "the Cloud TPU API doesn't offer tpu7x as a TPU VM", on_gke)?;
        require(self.num_slices == 1, "num_slices", "TPU VMs come one slice at a time", on_gke)?;
        require(!self.scale_to_zero, "scale_to_zero", "`scale_to_zero` sets up GKE's pools, not TPU VMs", on_gke)?;
        require(!self.flex_start, "flex_start", "`flex_start` sets up GKE's pools, not TPU VMs", on_gke)?;
        for source in &self.ssh_from {
            require(
                source_range(source).is_some(),
                "ssh_from",
                format!("`{source}` is not an IPv4 address or range"),
                "write it as 203.0.113.7 or 203.0.113.0/24, or `iap` for Identity-Aware Proxy",
            )?;
        }
        let (kind, size) = (self.disk_type(shape), self.data_disk_gib);
        require(
            disk_types(shape).contains(&kind),
            "data_disk_type",
            format!("{} hosts can't share a disk of type `{kind}`", shape.family.name),
            format!("they take {}", disk_types(shape).join(" or ")),
        )?;
        require(
            size == 0 || (10..=65_536).contains(&size),
            "data_disk_gib",
            format!("a data disk holds 10 to 65536 GiB, not {size}"),
            "choose a size in that range, or 0 for no disk",
        )?;
        let Some(speed) = self.data_disk_mib_per_s else { return Ok(()) };
        require(
            kind == HYPERDISK_ML && speed >= 400,
            "data_disk_mib_per_s",
            format!("a disk of type {kind} can't be given {speed} MiB/s"),
            "only hyperdisk-ml takes a throughput, of 400 or more",
        )
    }

    /// It follows the family alone, so that resizing the slice never replaces the disk.
    pub fn disk_type(&self, shape: &Shape) -> &str {
        self.data_disk_type.as_deref().unwrap_or(disk_types(shape)[0])
    }

    /// Hyperdisk ML is billed by throughput, and Google's default grows steeply with size, so ask for little.
    pub fn disk_throughput(&self, shape: &Shape) -> u32 {
        self.data_disk_mib_per_s.unwrap_or(400.max(100 * shape.hosts()).max(self.data_disk_gib.div_ceil(8)))
    }

    /// The module's variables.
    pub fn variables(&self, name: &str) -> Result<Value> {
        let shape = self.shape()?;
        let gke = json!({
            "machine_type": shape.machine_type(),
            "topology": shape.topology(),
            "num_slices": self.num_slices,
            "spot": self.spot,
            "flex_start": self.flex_start,
            "scale_to_zero": self.scale_to_zero,
            "reservation": self.reservation,
            "cpu_machine_type": self.cpu_machine_type,
        });
        let filestore = json!({"gib": self.filestore_gib, "tier": self.filestore_tier});
        let data_disk = json!({
            "gib": self.data_disk_gib,
            "type": self.disk_type(&shape),
            "mib_per_s": self.disk_throughput(&shape),
        });
        Ok(json!({
            "name": name,
            "project": self.project,
            "zone": self.zone,
            "gke": (self.platform == Platform::Gke).then_some(gke),
            "filestore": (self.filestore_gib > 0).then_some(filestore),
            "data_disk": (self.data_disk_gib > 0).then_some(data_disk),
            "ssh_from": self.ssh_from.iter().filter_map(|source| source_range(source)).collect::<Vec<_>>(),
            // Every plan is searched for deleted data before it is applied.
            "protect_data": false,
        }))
    }
}

/// The disks that a family's hosts can share, the one that serves most hosts first.
fn disk_types(shape: &Shape) -> &'static [&'static str] {
    match shape.family.name {
        "v2" | "v3" | "v4" => &["pd-balanced"],
        "v5litepod" | "v5p" => &[HYPERDISK_ML, "pd-balanced"],
        _ => &[HYPERDISK_ML],
    }
}

fn source_range(source: &str) -> Option<String> {
    if source == "iap" {
        return Some(IAP_RANGE.into());
    }
    let (address, bits) = source.split_once('/').unwrap_or((source, "32"));
    let (address, bits) = (address.parse::<Ipv4Addr>().ok()?, bits.parse::<u32>().ok().filter(|bits| *bits <= 32)?);
    Some(format!("{}/{bits}", address & Ipv4Addr::from(u32::MAX.checked_shl(32 - bits).unwrap_or(0))))
}

/// Compute Engine's rule for names.
pub fn is_label(text: &str, most: usize) -> bool {
    text.len() <= most
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && !text.ends_with('-')
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

fn is_dotted_name(text: &str) -> bool {
    text.len() >= 3 && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c))
}

fn is_zone(text: &str) -> bool {
    let [_, region, suffix] = text.split('-').collect::<Vec<_>>()[..] else { return false };
    let is_letter = match suffix.as_bytes() {
        [b'a', b'i', number @ .., b'a'..=b'z'] => !number.is_empty() && number.iter().all(u8::is_ascii_digit),
        other => matches!(other, [b'a'..=b'z']),
    };
    is_label(text, 63) && region.ends_with(|c: char| c.is_ascii_digit()) && is_letter
}

#[test]
fn ai_zones_are_zones() {
    assert!(["us-west4-a", "us-central1-ai1a", "us-south1-ai12b"].into_iter().all(is_zone));
    assert!(!["us-west4", "us-central1-ai1", "us-central1-aia", "us-central1-aixa"].into_iter().any(is_zone));
}
