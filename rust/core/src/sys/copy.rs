//! Copying bytes, in the ways that measured fastest.

use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;

#[inline(always)]
pub fn copy(from: &[u8], to: &mut [MaybeUninit<u8>]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: the lengths are equal, and an exclusive slice overlaps no other.
    unsafe { through_cache(from.as_ptr(), to.as_mut_ptr().cast(), from.len()) };
}

/// Calls `copy` with each piece and its part of `to`, which they fill exactly.
#[inline(always)]
pub fn spread<'a, T>(
    pieces: impl Iterator<Item = &'a [u8]>,
    mut to: &mut [T],
    mut copy: impl FnMut(&[u8], &mut [T]),
) {
    for piece in pieces {
        copy(piece, to.split_off_mut(..piece.len()).expect("the pieces fit"));
    }
    assert!(to.is_empty());
}

/// # Safety
/// As for `copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn through_cache(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's word. The loop needs AVX2, which `wants_loop` has seen.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= amd::LONG && amd::wants_loop() {
            return amd::copy(from, to, len);
        }
        copy_nonoverlapping(from, to, len)
    }
}

pub(crate) fn detect_processor() {
    #[cfg(target_arch = "x86_64")]
    amd::wants_loop();
}

/// glibc takes `rep movsb` for long copies, which on AMD's processors is slower than a plain loop.
#[cfg(target_arch = "x86_64")]
mod amd {
    use std::arch::x86_64::{__cpuid, _mm256_loadu_si256, _mm256_storeu_si256};
    use std::sync::LazyLock;

    pub const LONG: usize = 2048;
    const ROUND: usize = 128;

    #[inline]
    pub fn wants_loop() -> bool {
        static WANTED: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: every x86-64 processor has the instruction. Rust knows that from 1.94 on.
            #[allow(unused_unsafe)]
            let vendor = unsafe { __cpuid(0) }.ebx;
            vendor.to_le_bytes() == *b"Auth" && is_x86_feature_detected!("avx2")
        });
        *WANTED
    }

    /// # Safety
    /// As for `copy_nonoverlapping`, with at least `ROUND` bytes.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: every round lies within `len`. The first and the last overlap the aligned ones between.
        let round = |at: usize| unsafe {
            let parts = [0, 1, 2, 3].map(|part| _mm256_loadu_si256(from.add(at + 32 * part).cast()));
            (0..4).for_each(|part| _mm256_storeu_si256(to.add(at + 32 * part).cast(), parts[part]));
        };
        round(0);
        (64 - to.addr() % 64..len - ROUND).step_by(ROUND).for_each(round);
        round(len - ROUND);
    }
}

/// Copies without bringing the destination into the cache, where the processor can.
///
/// # Safety
/// As for `copy_nonoverlapping`.
pub unsafe fn past_cache(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller's word, and the processor has the instructions.
        return unsafe { stream(from, to, len) };
    }
    // SAFETY: the caller's word.
    unsafe { copy_nonoverlapping(from, to, len) }
}

/// On Zen 2, stores of 16 bytes reach half the speed of these, and without the prefetch a fifth is lost.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const ROUND: usize = 128;
    const AHEAD: usize = 1024;
    let head = to.align_offset(64).min(len);
    let end = head + (len - head) / ROUND * ROUND;
    // SAFETY: every access lies within `len`, and the streaming stores are aligned. The fence orders them
    // before any later store, as Rust's memory model requires.
    unsafe {
        copy_nonoverlapping(from, to, head);
        for at in (head..end).step_by(ROUND) {
            // What lies beyond `len` may be a ring's lines that its writer is busy with.
            if at + AHEAD < end {
                prefetch(from.add(at + AHEAD));
                prefetch(from.add(at + AHEAD + 64));
            }
            let parts = [0, 1, 2, 3].map(|part| _mm256_loadu_si256(from.add(at + 32 * part).cast()));
            (0..4).for_each(|part| _mm256_stream_si256(to.add(at + 32 * part).cast(), parts[part]));
        }
        copy_nonoverlapping(from.add(end), to.add(end), len - end);
        _mm_sfence();
    }
}

/// Starts to fetch the line at any address.
#[inline(always)]
pub fn prefetch(place: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(place.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
}

/// Views initialised bytes as a place to copy to.
///
/// # Safety
/// The caller writes only initialised bytes through the result.
#[inline]
pub unsafe fn as_target(bytes: &mut [u8]) -> &mut [MaybeUninit<u8>] {
    // SAFETY: the two types have one layout.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_are_exact_at_any_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(2400).collect();
        for copy in [super::past_cache, super::through_cache] {
            for (skip, len) in (0..70).flat_map(|skip| (0..200).chain(2040..2310).map(move |len| (skip, len)))
            {
                let (mut to, mut expected) = ([0; 2400], [0; 2400]);
                expected[skip..skip + len].copy_from_slice(&from[3..3 + len]);
                // SAFETY: both ranges lie inside their arrays.
                unsafe { copy(from[3..].as_ptr(), to[skip..].as_mut_ptr(), len) };
                assert_eq!(to, expected);
            }
        }
    }
}
