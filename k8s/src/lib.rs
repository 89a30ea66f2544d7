//! A slice on Kubernetes: its objects, bring-up, forwarding and removal.

mod api;
mod backend;
mod buckets;
mod checks;
mod debounce;
mod diagnosis;
mod doctor;
mod exec;
mod fields;
mod fit;
mod flags;
mod forward;
mod labels;
mod login;
mod mirror;
mod objects;
mod parking;
mod patch;
mod pin;
mod placement;
mod plan;
mod pods;
mod pools;
mod quantity;
mod queue;
mod secrets;
mod settings;
mod start;
mod steps;
mod stop;
mod storage;
mod stored;
mod target;
mod tunnel;
mod upload;
mod view;
mod watch;

#[cfg(test)]
mod tests;

pub use backend::Kubernetes;
pub use exec::{enter, shell};
pub use flags::{Cluster, UpArgs};
pub use parking::scale_down;
pub use watch::watch_pods;
