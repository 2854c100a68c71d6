//! Where a message is put together while it lies in no caller's buffer.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use crate::Result;
use crate::aligned::Aligned;
use crate::buffer::{Held, ReceiveBuffer};

pub enum Stash {
    Own(Aligned),
    /// A buffer of the message's size, and how much of it is filled. A receive returns it without a copy.
    Supplied(Held<dyn ReceiveBuffer>, usize),
}

impl Default for Stash {
    fn default() -> Self {
        Self::Own(Aligned::default())
    }
}

impl Stash {
    pub(super) fn filled(&self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Supplied(_, filled) => *filled,
        }
    }

    /// Whether it has no memory yet, so that a supplied buffer can take its place.
    pub(super) fn is_unused(&self) -> bool {
        matches!(self, Self::Own(bytes) if bytes.is_unused())
    }

    pub(super) fn bytes(&mut self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            // SAFETY: `extend` has vouched for the first `filled` bytes.
            Self::Supplied(buffer, filled) => unsafe {
                std::slice::from_raw_parts(buffer.space()[..*filled].as_ptr().cast(), *filled)
            },
        }
    }

    /// Reserves addresses for a whole message, if it can, so that the stash never has to move.
    pub(super) fn reserve(&mut self, total: usize) {
        if let Self::Own(bytes) = self
            && bytes.is_unused()
        {
            bytes.reserve(total).ok();
        }
    }

    /// Room for the next `len` bytes of a message of `total`. Unless it is reserved, memory doubles as bytes
    /// arrive, so that it follows what a peer has sent and not what it has announced.
    pub(super) fn spare(&mut self, len: usize, total: usize) -> Result<&mut [MaybeUninit<u8>]> {
        match self {
            Self::Own(bytes) => {
                if bytes.spare().len() < len {
                    bytes.reserve(bytes.len().clamp(len, total - bytes.len()))?;
                }
                Ok(&mut bytes.spare()[..len])
            }
            Self::Supplied(buffer, filled) => Ok(&mut buffer.space()[*filled..][..len]),
        }
    }

    /// # Safety
    /// The first `len` bytes of what `spare` gave have been written.
    pub(super) unsafe fn extend(&mut self, len: usize) {
        match self {
            // SAFETY: the caller vouches for the bytes.
            Self::Own(bytes) => unsafe { bytes.extend(len) },
            Self::Supplied(_, filled) => *filled += len,
        }
    }
}
