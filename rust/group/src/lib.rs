//! Groups of processes: tagged messages, collectives and reductions, on the core's connections.
//!
//! A [`Mesh`] is one process's connections to the others that it has joined, and all its groups share that. It matches
//! messages and spreads the news of deaths. A [`Group`] runs one collective at a time. Each is an `async fn` in
//! `collectives`, which a `turn` polls from the core's wait loop: on the caller's thread, or on the group's own.

mod call;
mod collectives;
mod error;
mod fault;
mod group;
mod mesh;
mod reduce;
mod span;
mod task;
mod turn;

pub use call::{Arguments, Buffer, Call, Kind};
pub use error::{Error, Result};
pub use group::Group;
pub use mesh::{MAX_MEMBERS, Mesh, Place};
pub use reduce::{Dtype, Op};
pub use span::Span;
pub use task::{Kept, Outcome, Task};

/// A process's rank in the group that it has joined. In any other group it has a rank of that group's.
pub type Id = u16;
