//! The data path of burstwire.
