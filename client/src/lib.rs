//! Asking a slice for things: the client, a notebook's session with its slice, and each magic.
//!
//! The "TPU slice" kernel calls the magics directly. The Python package calls them through [`bridge`].

mod agreement;
pub mod bridge;
mod buffers;
mod client;
mod connection;
mod flags;
mod folder;
mod follow;
mod front_end;
mod imports;
mod invocation;
mod lending;
mod listing;
pub mod magics;
mod paced_comms;
mod pip_files;
mod saves;
mod session;
mod settings;
mod split;
mod widgets;

pub use client::{Call, Client, unexpected};
pub use front_end::{Answer, CellEvent, FrontEnd, Outcome, Stop, Surface};
pub use invocation::Invocation;
pub use session::{Choice, Finder, Found, NOBODY_IS_FREE, Notify, Session};
pub use widgets::Widgets;
