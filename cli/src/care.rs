//! The flags of `up` that look after a slice with nobody there.

use tpukernel_base::Result;
use tpukernel_deploy::notify::check_url;
use tpukernel_wire::protocol::CareSettings;

use crate::times;

pub const NOTIFY_VARIABLE: &str = "TPUKERNEL_NOTIFY";
const OFF: &str = "off";

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Long runs (a running slice takes these too, and `off` turns each off)")]
pub struct Args {
    /// Save the variables this often, as in 10m, and at a preemption notice. They come back with replaced hosts
    #[arg(long, value_name = "TIME", value_parser = seconds_or_off)]
    autosave: Option<u64>,
    /// After this long without a cell, as in 30m, save the variables and give the chips back
    #[arg(long, value_name = "TIME", value_parser = seconds_or_off)]
    idle_timeout: Option<u64>,
    /// Post to this URL, such as a Slack webhook, when a long cell ends or something goes wrong
    #[arg(long, value_name = "URL", env = NOTIFY_VARIABLE, hide_env_values = true)]
    notify: Option<String>,
    /// How long a cell must run, or hang, to be worth a notification [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    notify_after: Option<u64>,
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    times::with_units(text).map(|time| time.as_secs()).ok_or("give up to 7 days with a unit, as in 90s, 10m or 1h30m")
}

fn seconds_or_off(text: &str) -> Result<u64, &'static str> {
    if text.eq_ignore_ascii_case(OFF) { Ok(0) } else { seconds(text) }
}

/// Empty for `off`.
pub fn notify_url(given: Option<&String>) -> Result<Option<String>> {
    match given.map(|url| url.trim()) {
        None | Some("") => Ok(None),
        Some(url) if url.eq_ignore_ascii_case(OFF) => Ok(Some(String::new())),
        Some(url) => check_url(url).map(|()| Some(url.into())),
    }
}

impl Args {
    pub fn change(&self) -> Result<CareSettings> {
        let (&Self { autosave, idle_timeout, notify_after, .. }, notify) = (self, notify_url(self.notify.as_ref())?);
        Ok(CareSettings { autosave, idle_timeout, notify, notify_after, ..CareSettings::default() })
    }
}
