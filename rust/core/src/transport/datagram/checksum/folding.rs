//! CRC32C by carry-less multiplication, 128 bytes a round, in the widest vectors that the processor has.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::sync::LazyLock;

const BLOCK: usize = 64;

#[derive(Clone, Copy)]
enum Width {
    Avx512,
    Avx,
}

impl Width {
    const BEST_FIRST: [Self; 2] = [Self::Avx512, Self::Avx];

    fn is_supported(self) -> bool {
        match self {
            Self::Avx512 => is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq"),
            Self::Avx => is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq"),
        }
    }
}

/// Exists only with a width that the processor supports.
pub struct Sum(u32, Width);

impl Sum {
    #[inline]
    pub fn start(bytes: &[u8]) -> Option<Self> {
        static BEST: LazyLock<Option<Width>> =
            LazyLock::new(|| Width::BEST_FIRST.into_iter().find(|width| width.is_supported()));
        let mut sum = Self(!0, (*BEST)?);
        // SAFETY: nothing is copied.
        unsafe { sum.extend::<false>(bytes, std::ptr::null_mut()) };
        Some(sum)
    }

    #[inline]
    pub fn copy(&mut self, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        // SAFETY: the lengths are equal.
        unsafe { self.extend::<true>(from, to.as_mut_ptr()) };
    }

    #[inline]
    pub fn finish(self) -> u32 {
        !self.0
    }

    /// # Safety
    /// With `COPY`, `to` has room for the bytes.
    #[inline]
    unsafe fn extend<const COPY: bool>(&mut self, bytes: &[u8], to: *mut u8) {
        #[target_feature(enable = "avx512f,vpclmulqdq")]
        unsafe fn avx512<const COPY: bool>(sum: u32, bytes: &[u8], to: *mut u8) -> u32 {
            // SAFETY: the caller's word.
            unsafe { extend::<__m512i, COPY>(sum, bytes, to) }
        }
        #[target_feature(enable = "avx,pclmulqdq")]
        unsafe fn avx<const COPY: bool>(sum: u32, bytes: &[u8], to: *mut u8) -> u32 {
            // SAFETY: the caller's word.
            unsafe { extend::<[__m128i; 4], COPY>(sum, bytes, to) }
        }
        // SAFETY: the caller vouches for `to`, and the processor supports the width.
        self.0 = unsafe {
            match self.1 {
                Width::Avx512 => avx512::<COPY>(self.0, bytes, to),
                Width::Avx => avx::<COPY>(self.0, bytes, to),
            }
        };
    }
}

/// x^exponent modulo the polynomial, with its bits reversed as the CRC has them.
const fn power(exponent: u32) -> i64 {
    let (mut value, mut done) = (1u32 << 31, 0);
    while done < exponent {
        (value, done) = (value >> 1 ^ ((value & 1) * 0x82f6_3b78), done + 1);
    }
    value as i64
}

/// What moves each half of a 128-bit lane so many bytes further on.
const fn shift(bytes: u32) -> [i64; 2] {
    [power(8 * bytes + 31), power(8 * bytes - 33)]
}

/// Four lanes of 128 bits, which any 64 bytes make.
trait Block: Copy {
    /// Multiplies each lane by its shift, and adds that to the same lane of `onto`.
    ///
    /// # Safety
    /// The processor has the instructions of this width.
    unsafe fn fold(self, by: [[i64; 2]; 4], onto: Self) -> Self;
}

impl Block for __m512i {
    #[inline(always)]
    unsafe fn fold(self, [a, b, c, d]: [[i64; 2]; 4], onto: Self) -> Self {
        // SAFETY: the caller's word.
        unsafe {
            let by = _mm512_setr_epi64(a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]);
            let (low, high) =
                (_mm512_clmulepi64_epi128::<0>(self, by), _mm512_clmulepi64_epi128::<0x11>(self, by));
            _mm512_ternarylogic_epi64::<0x96>(low, high, onto)
        }
    }
}

impl Block for [__m128i; 4] {
    #[inline(always)]
    unsafe fn fold(self, by: [[i64; 2]; 4], mut onto: Self) -> Self {
        for ((lane, [low, high]), onto) in self.into_iter().zip(by).zip(&mut onto) {
            // SAFETY: the caller's word.
            unsafe {
                let by = _mm_set_epi64x(high, low);
                let (low, high) =
                    (_mm_clmulepi64_si128::<0>(lane, by), _mm_clmulepi64_si128::<0x11>(lane, by));
                *onto = _mm_xor_si128(_mm_xor_si128(low, *onto), high);
            }
        }
        onto
    }
}

/// # Safety
/// The processor has the instructions of `B`. With `COPY`, `to` has room for the bytes.
#[inline(always)]
unsafe fn extend<B: Block, const COPY: bool>(mut sum: u32, bytes: &[u8], to: *mut u8) -> u32 {
    const { assert!(size_of::<B>() == BLOCK) };
    let (head, blocks) = match bytes.len() < 2 * BLOCK {
        true => (bytes, &[][..]),
        false => bytes.as_rchunks::<BLOCK>(),
    };
    // SAFETY: both widths imply SSE 4.2. A block is as long as a `B` or as eight words, any bits make either, and it
    // lies as far into `to` as it does into `bytes`.
    unsafe {
        if COPY {
            std::ptr::copy_nonoverlapping(head.as_ptr(), to, head.len());
        }
        let (mut odd, words) = head.as_rchunks::<8>();
        if let Some((half, rest)) = odd.split_first_chunk() {
            (sum, odd) = (_mm_crc32_u32(sum, u32::from_le_bytes(*half)), rest);
        }
        for &byte in odd {
            sum = _mm_crc32_u8(sum, byte);
        }
        for &word in words {
            sum = _mm_crc32_u64(sum.into(), u64::from_le_bytes(word)) as u32;
        }
        if blocks.is_empty() {
            return sum;
        }

        let take = |index: usize| {
            let block = blocks[index].as_ptr().cast::<B>().read_unaligned();
            if COPY {
                to.add(head.len() + index * BLOCK).cast::<B>().write_unaligned(block);
            }
            block
        };
        let (one, two) = const { ([shift(64); 4], [shift(128); 4]) };
        let mut first = take(0);
        *(&raw mut first).cast::<u32>() ^= sum;
        let mut next = 1 + blocks.len() % 2;
        if next == 2 {
            first = first.fold(one, take(1));
        }
        let mut second = take(next);
        while next + 2 < blocks.len() {
            (first, second, next) =
                (first.fold(two, take(next + 1)), second.fold(two, take(next + 2)), next + 2);
        }
        let all = first.fold(one, second);
        let moved = all.fold(const { [shift(48), shift(32), shift(16), [0; 2]] }, std::mem::zeroed());
        let [[.., low, high], [a, b, c, d, e, f, ..]] =
            [all, moved].map(|block| std::mem::transmute_copy::<B, [u64; 8]>(&block));
        _mm_crc32_u64(_mm_crc32_u64(0, low ^ a ^ c ^ e), high ^ b ^ d ^ f) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_width_that_the_processor_has_agrees_with_the_library() {
        let bytes: Vec<u8> = (1..=251).cycle().take(600).collect();
        for width in Width::BEST_FIRST.into_iter().filter(|width| width.is_supported()) {
            for from in (0..bytes.len()).map(|len| &bytes[..len]) {
                let (mut sum, mut to) = (Sum(!0, width), vec![0; from.len()]);
                sum.copy(from, &mut to);
                assert_eq!((sum.finish(), &to[..]), (crc_fast::crc32_iscsi(from), from));
            }
        }
    }
}
