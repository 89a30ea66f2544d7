//! Messages, signing, encryption, connection files and transport.

pub mod connection;
pub mod link;
mod message;
pub mod noise;
mod replays;
mod throttle;
pub mod zmtp;

pub use connection::ConnectionFile;
pub use message::{DELIMITER, Frames, Header, Key, Message, Session, WireError, now, to_json};
pub use replays::Replays;
pub use throttle::Throttle;
pub use tpukernel_protocol as protocol;
