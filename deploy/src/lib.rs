//! What all backends share: finding, starting and stopping a slice, getting our runtime onto hosts, forwarding and
//! the preflight. The local backend is here too.

pub mod chips;
pub mod doctor;
pub mod down;
pub mod forward;
mod local;
pub mod network;
pub mod notebook;
pub mod notify;
pub mod packages;
pub mod preflight;
pub mod runtime;
mod slices;
pub mod up;
pub mod upload;

pub use local::Local;
pub use runtime::Runtime;
pub use slices::{Slice, Slices};
