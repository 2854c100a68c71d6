//! Waiting, and waking those who wait.

pub mod descriptor;
#[cfg(all(test, feature = "loom"))]
mod models;
pub mod signal;
pub mod spin;
pub mod task;
pub mod wait;
pub mod watch;
