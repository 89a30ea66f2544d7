//! Asking a slice for things: the client, a notebook's session with its slice, and each magic.
//!
//! The "TPU slice" kernel calls the magics directly. The Python package calls them through [`bridge`].

mod agreement;
pub mod bridge;
mod buffers;
mod client;
mod connection;
mod fetch;
mod flags;
mod folder;
mod follow;
mod front_end;
mod imports;
mod invocation;
mod lending;
mod listing;
pub mod magics;
mod memory;
mod paced_comms;
mod peek;
mod pictures;
mod pip_files;
mod plot;
mod profile;
mod saves;
mod session;
mod settings;
mod show;
mod split;
mod widgets;

pub use client::{Call, Client, unexpected};
pub use front_end::{Answer, CellEvent, FrontEnd, Outcome, Stop, Surface};
pub use invocation::Invocation;
pub use session::{Choice, Finder, Found, NOBODY_IS_FREE, Notify, Session};
pub use widgets::Widgets;
