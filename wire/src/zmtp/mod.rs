//! A small ZMTP 3, for the sockets that we bind and those that we dial.
//!
//! The `zeromq` crate takes memory from declared lengths and lets one slow peer block the rest.
//! This one has a task and a byte-bounded queue per connection. `tests/wire/listener.rs` lists what the crate must
//! survive before this module can go.

mod admission;
pub mod codec;
mod dialled;
mod listener;
mod options;
mod peer;
mod plain;
mod routes;
mod socket;

pub use admission::Admission;
pub use listener::{Event, serve};
pub use options::{Kind, Options};
pub use peer::{Peer, PeerId};
pub use plain::Plain;
pub use routes::Routes;
pub use socket::Socket;
