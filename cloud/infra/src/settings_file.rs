//! The settings as a file that people edit.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use toml::Spanned;
use tpukernel_base::{Context, Error, ErrorKind, Result, text};

use crate::settings::{FORMAT, Fault, HYPERDISK_ML, Platform, Settings};

/// The file that `init` writes. Settings that were not chosen appear as comments, ready to be switched on.
pub fn render(name: &str, settings: &Settings) -> Result<String> {
    let shape = settings.shape()?;
    let s = settings;
    let mut text = format!("# The environment `{name}`. After a change, run `tpukernel infra apply --name {name}`.\n");
    text += &line(true, "format", s.format, "");
    text += &line(true, "project", &s.project, "");
    text += &line(true, "zone", &s.zone, "");
    text += &line(true, "platform", s.platform, "gke or tpu-vm");
    let bucket = s.state_bucket.as_deref().unwrap_or("my-bucket");
    text += &line(s.state_bucket.is_some(), "state_bucket", bucket, "keeps the state there, not in this folder");

    text += "\n";
    text += &line(true, "slice", &s.slice, "");
    if let Some(topology) = shape.topology().filter(|sides| s.topology.is_some() || sides.matches('x').count() == 2) {
        text += &line(s.topology.is_some(), "topology", topology, "for another wiring than the usual one");
    }
    text += &line(true, "spot", s.spot, "cheaper, but Google can take the TPUs back at any time");
    text += &line(s.reservation.is_some(), "reservation", s.reservation.as_deref().unwrap_or("my-reservation"), "");
    if s.platform == Platform::Gke {
        text += &line(true, "flex_start", s.flex_start, "TPUs come when a slice asks for them, for up to 7 days");
        text += &line(true, "scale_to_zero", s.scale_to_zero, "TPUs that no pod has used for about 10 minutes go");
        text += &line(true, "num_slices", s.num_slices, "one TPU pool each");
        text += &line(true, "cpu_machine_type", &s.cpu_machine_type, "runs Jupyter and the controller");
    } else {
        text += &line(true, "ssh_from", &s.ssh_from, "who may reach port 22 from outside: addresses, ranges, \"iap\"");
    }

    text += "\n";
    text += &line(true, "filestore_gib", s.filestore_gib, "the NFS share; 0 for none");
    text += &line(true, "filestore_tier", &s.filestore_tier, "BASIC_HDD, BASIC_SSD, ZONAL or REGIONAL");
    if s.platform == Platform::TpuVm {
        text += &line(true, "data_disk_gib", s.data_disk_gib, "a disk that every host reads; 0 for none");
        text += &line(s.data_disk_gib > 0, "data_disk_type", s.disk_type(&shape), "");
        if s.disk_type(&shape) == HYPERDISK_ML {
            text += &line(false, "data_disk_mib_per_s", s.disk_throughput(&shape), "for all hosts together; billed");
        }
    }
    Ok(text)
}

fn line(set: bool, key: &str, value: impl Serialize, comment: &str) -> String {
    // These values are written alike in JSON and in TOML.
    let setting = format!("{}{key} = {}", if set { "" } else { "# " }, serde_json::json!(value));
    if comment.is_empty() { format!("{setting}\n") } else { format!("{setting:36} # {comment}\n") }
}

pub fn read(path: &Path) -> Result<Settings> {
    let bytes = std::fs::read(path).context(format_args!("can't read {}", path.display()))?;
    parse(&bytes).map_err(|(line, error)| {
        let place = line.map_or(String::new(), |line| format!(", line {line}"));
        error.during(format_args!("{}{place}", path.display())).with_kind(ErrorKind::Damaged)
    })
}

/// An error comes with its line, if it has one.
fn parse(bytes: &[u8]) -> Result<Settings, (Option<usize>, Error)> {
    let text = &text::decode(bytes).ok_or_else(|| {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        (Some(1 + valid.matches('\n').count()), Error::new("the text is not UTF-8").hint("save it as UTF-8"))
    })?;
    let line_at = |offset: usize| Some(1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count());
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|cause| {
        let line = cause.span().and_then(|span| line_at(span.start));
        let written = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
        let written: String = written.split('#').next().unwrap_or_default().trim_ascii().chars().take(60).collect();
        let error = Error::new(format!("can't read `{}`: {}", written.replace(char::is_control, " "), cause.message()));
        // A no-break space or a curly quote looks right, and comes with text that was pasted from a web page.
        let hint = match written.chars().find(|c| !c.is_ascii()) {
            Some(odd) => format!("it holds U+{:04X}: type the line again, with plain spaces and quotes", odd as u32),
            None => "the file is TOML: each setting once, as in slice = \"v6e-16\" or spot = true".into(),
        };
        (line, error.hint(hint))
    })?;
    let line_of = |key: &str| table.keys().find(|k| k.get_ref() == key).and_then(|key| line_at(key.span().start));

    if table.get("format").and_then(Value::as_u64).is_some_and(|format| format > FORMAT.into()) {
        return Err((line_of("format"), Error::new("this format is from a newer tpukernel").hint("upgrade tpukernel")));
    }
    let defaults = serde_json::json!(Settings::default());
    for (key, value) in &table {
        check_entry(key.get_ref(), value, &defaults).map_err(|error| (line_of(key.get_ref()), error))?;
    }
    let entries = table.iter().map(|(key, value)| (key.get_ref().clone(), value.clone())).collect();
    let settings: Settings =
        serde_json::from_value(Value::Object(entries)).context("bad settings").map_err(|e| (None, e))?;
    settings.check().map_err(|Fault { key, error }| (line_of(key), error))?;
    Ok(settings)
}

fn check_entry(key: &str, value: &Value, defaults: &Value) -> Result<()> {
    let Some(default) = defaults.get(key) else {
        let keys: Vec<&str> = defaults.as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect();
        let likeness = |known: &str| strsim::jaro_winkler(known, &key.to_lowercase());
        let nearest =
            keys.iter().filter(|known| likeness(known) > 0.8).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint =
            nearest.map_or(format!("the settings are {}", keys.join(", ")), |key| format!("did you mean `{key}`?"));
        return Err(Error::new(format!("there is no setting `{key}`")).hint(hint));
    };
    let wanted = match (key, default) {
        ("platform", _) => "\"gke\" or \"tpu-vm\"",
        ("data_disk_mib_per_s", _) | (_, Value::Number(_)) => "a whole number, without quotes or a unit",
        (_, Value::Bool(_)) => "true or false, without quotes",
        (_, Value::Array(_)) => "a list of quoted texts, such as [\"203.0.113.7\"]",
        _ => "text in quotes",
    };
    match serde_json::from_value::<Settings>(serde_json::json!({key: value})) {
        Ok(_) => Ok(()),
        Err(_) => Err(Error::new(format!("`{key}` can't be {value}")).hint(format!("it takes {wanted}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "project = \"my-project\"\nzone = \"us-west4-a\"\n";

    #[test]
    fn what_is_written_reads_back_also_with_every_comment_switched_on() {
        for more in [
            "slice = \"v5litepod-256\"",
            "slice = \"v5p-512\"\ntopology = \"4x4x16\"\nnum_slices = 2\nreservation = \"r\"\nstate_bucket = \"a.b\"",
            "slice = \"v2-8\"\nplatform = \"tpu-vm\"\nssh_from = [\"iap\", \"203.0.113.7\"]",
            "slice = \"v6e-16\"\nplatform = \"tpu-vm\"\ndata_disk_gib = 200\ndata_disk_type = \"hyperdisk-ml\"",
        ] {
            let settings = parse(format!("{START}{more}").as_bytes()).unwrap();
            let text = render("lab", &settings).unwrap();
            assert_eq!(parse(text.as_bytes()).unwrap(), settings, "{text}");
            let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(parse(from_windows.as_bytes()).unwrap(), settings);
            let from_powershell = Vec::from_iter(from_windows.encode_utf16().flat_map(u16::to_le_bytes));
            assert_eq!(parse(&from_powershell).unwrap(), settings);
            assert!(parse(text.replace("\n# ", "\n").as_bytes()).unwrap().reservation.is_some(), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let (gke, vm) = ("slice = \"v6e-16\"\n", "slice = \"v6e-16\"\nplatform = \"tpu-vm\"\n");
        for (before, mistake, expected) in [
            (gke, "sopt = true", "there is no setting `sopt`\nhint: did you mean `spot`?"),
            (gke, "num-slices = 2", "did you mean `num_slices`?"),
            (gke, "[network]", "the settings are format, project"),
            (gke, "spot = \"yes\"", "`spot` can't be \"yes\"\nhint: it takes true or false"),
            (gke, "spot = yes", "can't read `spot = yes`"),
            (gke, "spot\u{a0}= true", "it holds U+00A0"),
            (gke, "reservation = \u{201c}r\u{201d}", "it holds U+201C"),
            (gke, "slice = \"v6e-8\"", "duplicate key"),
            (gke, "filestore_gib = \"1TB\"", "a whole number"),
            (gke, "filestore_gib = -1", "a whole number"),
            (gke, "filestore_gib = 100", "1024 to 65433 GiB, not 100"),
            (gke, "filestore_tier = \"ssd\"", "the tiers are BASIC_HDD"),
            (gke, "platform = \"vm\"", "\"gke\" or \"tpu-vm\""),
            (gke, "format = 2", "newer tpukernel"),
            (gke, "num_slices = 0", "destroy --only tpu"),
            (gke, "topology = \"2x8\"", "the usual one is 4x4"),
            (gke, "data_disk_gib = 100", "for TPU VMs"),
            (gke, "state_bucket = \"gs://b/c\"", "without gs://"),
            ("slice = \"v6e-16\"\nspot = true\n", "reservation = \"r\"", "can't come from a reservation"),
            ("slice = \"v6e-16\"\nfilestore_tier = \"ZONAL\"\n", "filestore_gib = 2000", "the next is 2048"),
            ("", "slice = \"v2-32\"", "GKE doesn't offer v2-32"),
            ("", "slice = \"v5e-250\"", "the nearest are v5litepod-256"),
            ("platform = \"tpu-vm\"\n", "slice = \"tpu7x-8\"", "doesn't offer tpu7x"),
            ("slice = \"v6e-16\"\nspot = true\n", "flex_start = true", "neither spot nor"),
            (vm, "flex_start = true", "not TPU VMs"),
            (vm, "num_slices = 2", "one slice at a time"),
            (vm, "ssh_from = \"iap\"", "a list of quoted texts"),
            (vm, "ssh_from = [\"1.2.3.4/33\"]", "not an IPv4 address"),
            (vm, "data_disk_type = \"pd-balanced\"", "they take hyperdisk-ml"),
            (vm, "data_disk_mib_per_s = 10", "400 or more"),
        ] {
            let text = format!("{START}{before}{mistake}\n");
            let (line, error) = parse(text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(expected), "{mistake}: {error}");
            assert_eq!(line, Some(text.lines().count()), "{mistake}");
        }
        assert_eq!(parse(START.as_bytes()).unwrap_err().1.message, "`slice` is not set");
        assert_eq!(parse(b"caf\xe9").unwrap_err().1.message, "the text is not UTF-8");
    }
}
