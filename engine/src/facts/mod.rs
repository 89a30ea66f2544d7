//! What the operating system knows of this host, and what we keep on it.

pub mod activity;
pub mod chips;
pub mod family;
pub mod health;
pub mod marks;
pub mod memory;
pub mod scratch;
pub mod stack;
