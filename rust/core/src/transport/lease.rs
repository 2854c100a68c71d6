//! The times that datagrams and TCP share: how long a polling caller keeps the transport's thread asleep, and how
//! long small messages wait to be packed, which that lease bounds.

use crate::sys::time::MICROSECOND;

pub const LEASE: u64 = 300 * MICROSECOND;
/// While messages are held, or other threads depend on the polling.
pub const SHORT_LEASE: u64 = 100 * MICROSECOND;
pub const RENEW_BEFORE: u64 = 30 * MICROSECOND;
/// A caller that polls twice within this time is busy-polling, and takes the lease.
pub const BUSY_POLL_GAP: u64 = 50 * MICROSECOND;

/// Writes closer together than this are a burst, and are packed.
pub const BURST_GAP: u64 = 5 * MICROSECOND;
/// Packed messages leave when the first is this old, or when they fill a train or a frame.
pub const HOLD_TIME: u64 = 65 * MICROSECOND;
/// How many writes may join held ones without a look at the clock. The lease's timer bounds their wait.
pub const UNTIMED_WRITES: u64 = 15;
