//! The controller: it decides what runs where, keeps the cell log, and routes ipyparallel's messages.
//!
//! [`Controller`] makes every decision from inputs and a time that it is given, and never waits. It is made of parts
//! that each own their state, and a part imports only those before it:
//!
//! `journal`, `io`, `hosts`, `cells`, `clients`, `viewers`, `history`, `questions`, `init`, `collectives`, `sharing`,
//! `bulk`, `care`, `status`, `ipyparallel`. `controller` passes what happens in one to the others, and [`serve`] does the I/O.

mod bulk;
mod care;
mod cells;
mod chips;
mod clients;
mod collectives;
mod controller;
mod guard;
mod history;
mod hosts;
mod init;
mod io;
mod ipyparallel;
pub mod journal;
mod keeping;
mod ports;
mod questions;
mod server;
mod sharing;
mod status;
mod viewers;
mod widgets;

pub use cells::describe_failures;
pub use controller::{Controller, Input, Settings};
pub use hosts::HostNews;
pub use io::{Errand, Io};
pub use ipyparallel::Limits;
pub use ports::Port;
pub use server::{Config, Platform, serve};
pub use status::table as status_table;
pub use tpukernel_fold as fold;
