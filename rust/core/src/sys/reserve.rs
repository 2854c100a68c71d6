//! Memory that is kept for the moment when there is no other.
//!
//! Rust aborts the process when a small allocation fails. So the allocator here gives a reserve back to the system
//! and tries again, which leaves a call enough to raise its error. What grows with the traffic asks `has_headroom`
//! first, and is never paid for from the reserve.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::Mapping;

/// The reserve is in pieces, because the program may take most of each piece that is given back.
const PIECE: usize = 2 << 20;
const PIECES: usize = 4;
/// What queues leave for the program.
const HEADROOM: usize = 16 << 20;

/// Addresses only: the pages are never touched. It has no lock, which a `fork` could catch.
static RESERVE: [AtomicPtr<libc::c_void>; PIECES] = [const { AtomicPtr::new(null_mut()) }; PIECES];

/// Whether the process could map `len` more bytes, and still have memory to go on with.
pub fn has_headroom(len: usize) -> bool {
    Mapping::private(len.saturating_add(HEADROOM)).is_ok()
}

/// Makes the reserve whole, if there is memory to spare.
pub fn replenish() {
    for place in RESERVE.iter().filter(|place| place.load(Relaxed).is_null() && has_headroom(PIECE)) {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let piece = unsafe { libc::mmap(null_mut(), PIECE, access, flags, -1, 0) };
        if piece != libc::MAP_FAILED {
            unmap(place.swap(piece, Relaxed));
        }
    }
}

/// Whether the reserve is whole, and the program has memory beside it.
pub fn is_ample() -> bool {
    has_headroom(0) && RESERVE.iter().all(|place| !place.load(Relaxed).is_null())
}

/// Returns whether it was a piece, and not null.
fn unmap(piece: *mut libc::c_void) -> bool {
    // SAFETY: the caller has swapped the piece out of the reserve, so nothing else refers to it.
    !piece.is_null() && unsafe { libc::munmap(piece, PIECE) } == 0
}

/// Gives a piece of the reserve back to the system. Returns whether there was one.
#[cold]
pub fn release() -> bool {
    RESERVE.iter().any(|place| unmap(place.swap(null_mut(), Relaxed)))
}

/// The system's allocator, with the reserve behind it.
pub struct Allocator;

#[inline(always)]
fn persist(size: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    loop {
        let place = allocate();
        if !place.is_null() || size > PIECE / 2 || !release() {
            return place;
        }
    }
}

// SAFETY: every call goes to the system's allocator unchanged, and one that has failed has changed nothing.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller has made the same promises to us.
        persist(layout.size(), || unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        persist(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, place: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        persist(size, || unsafe { System.realloc(place, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(place, layout) }
    }
}
