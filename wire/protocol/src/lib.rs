//! What our own parts say to each other, beside ipyparallel's messages. `docs/protocol.md` describes it.

mod care;
mod cell;
mod client;
mod engine;
mod saves;
mod steps;

pub use care::*;
pub use cell::*;
pub use client::*;
pub use engine::*;
pub use saves::*;
use serde::{Deserialize, Serialize};
pub use steps::*;
use tpukernel_base::{Error, ErrorKind, Result};

/// Raise it with any change that a peer of the last release would misread or ignore to its user's harm. The greetings
/// keep their `version` where it is for ever, so that any two releases can tell each other apart.
pub const VERSION: u32 = 2;

/// The `msg_type` of the unsigned notice that answers a wrong signature on the registration port.
pub const WRONG_KEY: &str = "tpukernel_wrong_key";

/// Ties one of our messages to its connection and its place there. A replay has an old ticket or an old count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub ticket: u64,
    pub count: u64,
}

/// Refuses a peer whose `version` is not ours. `peer` and `we` name the two sides for whoever reads the error.
pub fn check_version(version: u32, peer: &str, we: &str) -> Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let release = env!("CARGO_PKG_VERSION");
    let message = format!("{peer} speaks protocol version {version}, and {we} ({release}) speaks version {VERSION}");
    Err(Error::of(ErrorKind::Incompatible, message).hint(
        "install the same tpukernel on both sides; with the newer one, `tpukernel up` starts the slice afresh, \
         which loses its variables",
    ))
}
