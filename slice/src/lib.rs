//! What a slice is: the shape catalogue, a host's environment, the record of a running slice and the backend trait.

pub mod backend;
pub mod catalogue;
pub mod checkup;
pub mod devices;
pub mod host;
mod progress;
pub mod record;

pub use backend::Backend;
pub use catalogue::Shape;
pub use progress::Progress;
pub use record::{Home, Record};
