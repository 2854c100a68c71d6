//! InfiniBand and RoCE: one UD queue pair as a device, and RC queue pairs for long messages.
#![allow(unsafe_code)]

mod bulk;
mod fabric;
mod handles;
mod lane;
mod ud;

pub use burstwire_verbs::{Mtu, RcOffer, RcTimers};

pub use self::bulk::{Bulk, Loan};
pub use self::fabric::{Adapter, Fabric, Settings};
pub use self::ud::Verbs;
