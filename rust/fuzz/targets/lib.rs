//! The bodies of the targets live with the core's tests, which run them from fixed seeds on stable Rust.

#[path = "../../core/tests/fuzz/frames.rs"]
pub mod frames;
#[path = "../../core/tests/fuzz/heap.rs"]
mod heap;
#[path = "../../core/tests/fuzz/input.rs"]
mod input;
#[path = "../../core/tests/fuzz/packets.rs"]
pub mod packets;
#[path = "../../core/tests/fuzz/ring.rs"]
pub mod ring;
#[path = "../../core/tests/fuzz/world.rs"]
mod world;
