//! Waiting, and waking those who wait.

pub mod signal;
pub mod wait;
