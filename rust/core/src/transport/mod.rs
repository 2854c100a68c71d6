//! The ways in which bytes reach a peer.

pub mod datagram;
pub mod rdma;
pub mod shm;
