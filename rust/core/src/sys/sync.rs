//! What the sleep and wake protocols are built from. The loom models put their own in its place.

pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence};
pub use std::thread::yield_now;

pub use super::lock;
