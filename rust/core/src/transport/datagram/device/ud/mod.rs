//! InfiniBand and RoCE: one UD queue pair as a device.
#![allow(unsafe_code)]

mod device;
mod fabric;
mod handles;

pub use self::device::Ud;
pub(crate) use self::fabric::RdmaStats;
pub use self::fabric::{Adapter, Fabric, Settings};
