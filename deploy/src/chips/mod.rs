//! A host's chips, and the processes that hold them.

mod free;
mod holders;

pub use free::Holders;
pub use holders::{HoldersArgs, holders};
pub use tpukernel_slice::devices::has_chips;
