//! Registering the program's memory without harm to a `fork`.
//!
//! Before Linux 5.12, pinned pages are not copied for a child. libibverbs then leaves them out of the child,
//! along with whatever else lies in them. So only pages that lie wholly inside a buffer are registered, and
//! its ends go through a copy.

use burstwire_verbs::{Access, ForkProtection, MemoryRegion, ProtectionDomain, fork_protection, page_size};

use crate::sys::memory::Mapping;

/// Bounds the work of one step when everything has to be copied.
const MOST_COPIED: usize = 1 << 20;

/// The start of a range, as the device can reach it.
pub struct Pinned {
    /// First, so that it is deregistered before the copy is unmapped.
    pub region: MemoryRegion,
    pub len: usize,
    /// What is registered, if that is not the range itself.
    copy: Option<Mapping>,
}

impl Pinned {
    /// Registers at least the first byte of the range, and at most all of it.
    ///
    /// # Safety
    /// The memory stays allocated while the result exists, and is initialised unless `access` is `LocalWrite`.
    pub unsafe fn new(
        domain: &ProtectionDomain,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Option<Self> {
        let page = page_size();
        let (len, in_place) = match fork_protection().ok()? {
            ForkProtection::Kernel => (len, true),
            ForkProtection::Library => match page - start.addr() % page {
                head if head < page || len < page => (len.min(head), false),
                _ => (len - len % page, true),
            },
            // After a fork, a write could move our side of a page, and leave the device with the child's.
            ForkProtection::Missing => (len.min(MOST_COPIED), false),
        };
        let copy = if in_place { None } else { Some(Mapping::private(len).ok()?) };
        if let Some(copy) = copy.as_ref().filter(|_| access != Access::LocalWrite) {
            // SAFETY: the caller vouches for the source, and the new mapping has room.
            unsafe { copy.base().copy_from_nonoverlapping(start, len) };
        }
        let start = copy.as_ref().map_or(start, |copy| copy.base());
        // SAFETY: the copy outlives the region, and the caller vouches for any other memory.
        let region = unsafe { domain.register(start, len, access) }.ok()?;
        Some(Self { region, len, copy })
    }

    /// Once the device has filled it, makes sure that the bytes are in the range.
    ///
    /// # Safety
    /// `start` is the one given to `new`, and can be written.
    pub unsafe fn deliver(self, start: *mut u8) {
        if let Some(copy) = &self.copy {
            // SAFETY: both have `len` bytes, and the device has finished with the copy.
            unsafe { start.copy_from_nonoverlapping(copy.base(), self.len) };
        }
    }

    /// Returns whether the peer's access has really ended.
    pub fn revoke(self) -> bool {
        self.region.deregister().is_ok()
    }
}
