//! The magics. To add one, write its module and put it in `ALL`: both kinds of notebook and `Slice` then have it.

mod check;
mod config;
mod debug;
mod fetch;
mod hosts;
mod interrupt;
mod log;
mod look;
mod magic;
mod parse;
mod profile;
mod px;
mod replay;
mod restart;
mod save;
mod sync;
mod variables;

use serde_json::{Map, Value};
use tpukernel_base::{Error, Result};

pub use self::check::Check;
pub use self::fetch::Fetch;
pub use self::interrupt::Interrupt;
pub use self::look::Mem;
pub use self::magic::Magic;
use self::parse::Entry;
pub use self::parse::{Description, Parsed};
pub use self::profile::Profile;
pub use self::px::{is_help, run_plain_cell};
pub use self::restart::Restart;
pub use self::save::{Restore, Save};
pub use self::sync::{SyncFolder, sync_imports};

const ALL: &[Entry] = &[
    Entry::of::<px::Px>(),
    Entry::of::<config::Config>(),
    Entry::of::<replay::LastResult>(),
    Entry::of::<replay::Attach>(),
    Entry::of::<interrupt::Interrupt>(),
    Entry::of::<hosts::Status>(),
    Entry::of::<hosts::Stack>(),
    Entry::of::<log::Log>(),
    Entry::of::<restart::Restart>(),
    Entry::of::<save::Save>(),
    Entry::of::<save::Restore>(),
    Entry::of::<variables::Push>(),
    Entry::of::<variables::Pull>(),
    Entry::of::<check::Check>(),
    Entry::of::<sync::SyncFolder>(),
    Entry::of::<debug::Debug>(),
    Entry::of::<look::Show>(),
    Entry::of::<look::Mem>(),
    Entry::of::<profile::ProfileCell>(),
    Entry::of::<profile::Profile>(),
    Entry::of::<fetch::Fetch>(),
];

/// With `%px`, which is `%%px` for one line.
pub fn names() -> Vec<&'static str> {
    ALL.iter().map(|entry| entry.name).chain(["%px"]).collect()
}

pub fn describe_all() -> Vec<Description> {
    ALL.iter().map(Entry::describe).collect()
}

fn find(name: &str) -> Result<&'static Entry> {
    let unknown = || Error::usage(format!("there is no magic `{name}`")).hint(format!("try {}", names().join(", ")));
    ALL.iter().find(|entry| entry.name == name).ok_or_else(unknown)
}

/// Reads what follows a magic's name on its line.
pub fn parse_line(name: &str, line: &str) -> Result<Parsed> {
    find(name)?.parse(crate::split::arguments(line)?)
}

/// Reads the arguments of a magic's method, which are named as in its [`Description`].
pub fn parse_call(name: &str, arguments: &Map<String, Value>) -> Result<Parsed> {
    let entry = find(name)?;
    entry.parse(entry.as_flags(arguments)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn call(name: &str, arguments: Value) -> Result<Parsed> {
        parse_call(name, arguments.as_object().unwrap())
    }

    #[test]
    fn every_magic_has_help_and_is_in_the_manual() {
        let manual = include_str!("../../../docs/notebook.md");
        for Description { name, help, .. } in describe_all() {
            assert!(help.contains(&format!("Usage: {name}")) && !help.starts_with("Usage"), "{help}");
            assert!(manual.contains(&format!("| `{name}")), "{name}");
        }
    }

    #[test]
    fn a_methods_arguments_are_never_taken_for_flags() {
        assert_eq!(call("%%px", json!({"targets": "-2:", "noblock": true})).unwrap().targets.unwrap(), "-2:");
        assert!(call("%pxsync", json!({"folder": "--targets", "targets": null})).is_ok());
        assert!(call("%pxrestart", json!({"yes": "no"})).is_err());
        assert!(call("%pxrestart", json!({"sure": true})).is_err());
    }
}
