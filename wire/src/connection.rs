//! ipyparallel's connection files.

use std::net::IpAddr;
use std::path::Path;

use serde_json::{Map, Value};
use tpukernel_base::{Error, ErrorKind, Result};

use crate::{Key, noise};

const HINT: &str = "use the ipcontroller-client.json or ipcontroller-engine.json that the running controller wrote";

/// Whether reading the file again is pointless. One that is missing or half-written may yet be put right.
pub fn is_hopeless(error: &Error) -> bool {
    error.kind == ErrorKind::Usage
}

/// A client or an engine file. Both name the registration port; the other ports differ.
#[derive(Clone)]
pub struct ConnectionFile {
    pub key: Key,
    /// Where to dial.
    pub host: String,
    pub registration: u16,
    /// Its controller is ours, so nothing may be said to it in plain text.
    pub is_encrypted: bool,
    /// Where the file came from, for messages.
    pub origin: String,
    fields: Map<String, Value>,
}

impl ConnectionFile {
    pub fn read(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        let bytes = std::fs::read(path)
            .map_err(|cause| Error::new(format!("can't read the connection file {origin}: {cause}")).hint(HINT))?;
        Self::parse(&bytes, &origin)
    }

    pub fn parse(bytes: &[u8], origin: &str) -> Result<Self> {
        let bad = |why: &str| Error::new(format!("the connection file {origin} {why}")).hint(HINT);
        let foreign = |why: &str| bad(why).with_kind(ErrorKind::Usage);
        let text = tpukernel_base::text::decode(bytes).ok_or_else(|| bad("is not text"))?;
        let fields = match serde_json::from_str(&text) {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => return Err(foreign("is not a JSON object")),
            Err(_) if text.trim().is_empty() => return Err(bad("is empty")),
            Err(cause) if cause.is_eof() => return Err(bad("ends early: it is half-written or was cut short")),
            Err(cause) => return Err(bad(&format!("is damaged: it is not JSON ({cause})"))),
        };
        let text = |name: &str| fields.get(name).and_then(Value::as_str).unwrap_or_default();
        let unsupported =
            |what: String, hint: &str| Error::usage(format!("the connection file {origin} {what}")).hint(hint);
        if fields.contains_key("shell_port") {
            return Err(foreign("belongs to a Jupyter kernel, not to a controller"));
        }
        let registration =
            fields.get("registration").and_then(port).ok_or_else(|| foreign("has no `registration` port"))?;
        if !text("curve_serverkey").is_empty() {
            let hint = "start ipyparallel's controller without CURVE, or use `tpukernel controller`, which encrypts";
            return Err(unsupported("asks for CURVE encryption, which tpukernel does not have".into(), hint));
        }
        if let Some(packer) = ["pack", "unpack"].map(text).into_iter().find(|p| !matches!(*p, "" | "json" | "orjson")) {
            return Err(unsupported(
                format!("asks for the `{packer}` packer"),
                "start the controller with the json packer",
            ));
        }
        if !matches!(text("signature_scheme"), "" | "hmac-sha256") {
            return Err(unsupported(format!("signs with {}", text("signature_scheme")), "use hmac-sha256"));
        }
        if !["", noise::PROTOCOL].contains(&text("encryption")) {
            return Err(unsupported(format!("asks for the encryption {}", text("encryption")), "upgrade tpukernel"));
        }
        let is_encrypted = !text("encryption").is_empty();
        if text("key").is_empty() {
            return Err(foreign("has no `key`, and nothing runs unsigned"));
        }
        let host = host_of(text("interface")).ok_or_else(|| foreign("has no tcp:// `interface`"))?;
        let host = dialable(host, text("location").trim());
        Ok(Self { key: Key::new(text("key")), host, registration, is_encrypted, origin: origin.into(), fields })
    }

    /// The port of a channel. Where the file lists several, engine `id` uses entry `id % len`.
    pub fn port(&self, channel: &str, id: u32) -> Result<u16> {
        let found = match self.fields.get(channel) {
            Some(Value::Array(ports)) => (id as usize).checked_rem(ports.len()).and_then(|at| port(&ports[at])),
            other => other.and_then(port),
        };
        found.ok_or_else(|| {
            Error::new(format!("the connection file {} has no `{channel}` port", self.origin)).hint(HINT)
        })
    }

    /// For a controller of this version that has answered in plain text.
    pub fn lacks_encryption(&self) -> Error {
        Error::usage(format!("the connection file {} lacks the `encryption` of its controller", self.origin)).hint(HINT)
    }

    /// Takes `location` for the file's own.
    pub fn located(self, location: Option<&str>) -> Self {
        let interface = self.fields.get("interface").and_then(Value::as_str).and_then(host_of);
        let host = interface.zip(location).map(|(interface, location)| dialable(interface, location));
        Self { host: host.unwrap_or(self.host), ..self }
    }

    /// The address that the controller listened on.
    pub fn interface(&self) -> Option<IpAddr> {
        host_of(self.fields.get("interface")?.as_str()?)?.replace('*', "0.0.0.0").parse().ok()
    }

    /// The key as it was written.
    pub fn key_text(&self) -> &str {
        self.fields.get("key").and_then(Value::as_str).unwrap_or_default()
    }

    /// The SSH server through which ipyparallel's engine would tunnel, if this is an engine file that names one.
    pub fn ssh(&self) -> Option<&str> {
        self.fields.get("hb_ping")?;
        self.fields.get("ssh")?.as_str().filter(|server| !server.is_empty())
    }
}

fn host_of(interface: &str) -> Option<&str> {
    Some(interface.trim().strip_prefix("tcp://")?.trim_matches(['[', ']']))
}

fn port(value: &Value) -> Option<u16> {
    let number = value.as_u64().or_else(|| value.as_str()?.trim().parse().ok())?;
    u16::try_from(number).ok().filter(|port| *port != 0)
}

/// A controller that listens on every interface is found at its `location`.
fn dialable(interface: &str, location: &str) -> String {
    let everywhere = matches!(interface, "*" | "") || interface.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    match () {
        () if !everywhere => interface.into(),
        () if location.is_empty() || location == tpukernel_base::process::hostname() => "127.0.0.1".into(),
        () => location.into(),
    }
}
