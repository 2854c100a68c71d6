//! CRC32C of packets.
//!
//! `crc-fast` is built for long inputs, and spends most of an Ethernet-sized one on its unaligned ends. With
//! AVX-512 there is a shorter way, which can also copy the bytes at no extra cost.

use crate::sys::copy::spread;

#[inline]
pub fn of(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(sum) = wide::Sum::start(bytes) {
        return sum.finish();
    }
    crc_fast::crc32_iscsi(bytes)
}

/// Fills `packet` from `start` on with the pieces, which fit exactly, and returns the checksum of all of it.
#[inline]
pub fn fill<'a>(packet: &mut [u8], start: usize, pieces: impl Iterator<Item = &'a [u8]>) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(mut sum) = wide::Sum::start(&packet[..start]) {
        spread(pieces, &mut packet[start..], |from, to| sum.copy(from, to));
        return sum.finish();
    }
    spread(pieces, &mut packet[start..], |from, to| to.copy_from_slice(from));
    of(packet)
}

pub fn detect_processor() {
    // Long enough for the library to choose its instructions.
    let bytes = std::hint::black_box([0; 1024]);
    std::hint::black_box((of(&bytes), crc_fast::crc32_iscsi(&bytes)));
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod wide {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    const BLOCK: usize = 64;

    /// Exists only where the processor has what `extend` needs.
    pub struct Sum(u32);

    impl Sum {
        #[inline]
        pub fn start(bytes: &[u8]) -> Option<Self> {
            static ABLE: LazyLock<bool> = LazyLock::new(|| {
                is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq")
            });
            // SAFETY: the processor has the features, and nothing is copied.
            ABLE.then(|| Self(unsafe { extend::<false>(!0, bytes, std::ptr::null_mut()) }))
        }

        #[inline]
        pub fn copy(&mut self, from: &[u8], to: &mut [u8]) {
            assert_eq!(from.len(), to.len());
            // SAFETY: `start` has seen the features, and the lengths are equal.
            self.0 = unsafe { extend::<true>(self.0, from, to.as_mut_ptr()) };
        }

        #[inline]
        pub fn finish(self) -> u32 {
            !self.0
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

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn fold(lanes: __m512i, [a, b, c, d]: [[i64; 2]; 4], onto: __m512i) -> __m512i {
        let by = _mm512_setr_epi64(a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]);
        let (low, high) =
            (_mm512_clmulepi64_epi128::<0>(lanes, by), _mm512_clmulepi64_epi128::<0x11>(lanes, by));
        _mm512_ternarylogic_epi64::<0x96>(low, high, onto)
    }

    /// # Safety
    /// With `COPY`, `to` has room for the bytes.
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn extend<const COPY: bool>(mut sum: u32, bytes: &[u8], to: *mut u8) -> u32 {
        let (head, blocks) = match bytes.len() < 2 * BLOCK {
            true => (bytes, &[][..]),
            false => bytes.as_rchunks::<BLOCK>(),
        };
        if COPY {
            // SAFETY: the caller's word.
            unsafe { std::ptr::copy_nonoverlapping(head.as_ptr(), to, head.len()) };
        }
        let (mut odd, words) = head.as_rchunks::<8>();
        if let Some((half, rest)) = odd.split_first_chunk() {
            (sum, odd) = (_mm_crc32_u32(sum, u32::from_le_bytes(*half)), rest);
        }
        sum = odd.iter().fold(sum, |sum, &byte| _mm_crc32_u8(sum, byte));
        sum = words.iter().fold(sum.into(), |sum, &word| _mm_crc32_u64(sum, u64::from_le_bytes(word))) as u32;
        if blocks.is_empty() {
            return sum;
        }

        // SAFETY: a block is as long as a vector, and lies as far into `to` as it does into `bytes`.
        let take = |index: usize| unsafe {
            let block = _mm512_loadu_si512(blocks[index].as_ptr().cast());
            if COPY {
                _mm512_storeu_si512(to.add(head.len() + index * BLOCK).cast(), block);
            }
            block
        };
        let (one, two) = const { ([shift(64); 4], [shift(128); 4]) };
        let mut first = _mm512_xor_si512(take(0), _mm512_zextsi128_si512(_mm_cvtsi32_si128(sum as i32)));
        let mut next = 1 + blocks.len() % 2;
        if next == 2 {
            first = fold(first, one, take(1));
        }
        let mut second = take(next);
        while next + 2 < blocks.len() {
            (first, second, next) =
                (fold(first, two, take(next + 1)), fold(second, two, take(next + 2)), next + 2);
        }
        let all = fold(first, one, second);
        let onto_last = const { [shift(48), shift(32), shift(16), [0; 2]] };
        let all = fold(all, onto_last, _mm512_maskz_mov_epi64(0xc0, all));
        let half = _mm256_xor_si256(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64::<1>(all));
        let lane = _mm_xor_si128(_mm256_castsi256_si128(half), _mm256_extracti128_si256::<1>(half));
        let sum = _mm_crc32_u64(0, _mm_extract_epi64::<0>(lane) as u64);
        _mm_crc32_u64(sum, _mm_extract_epi64::<1>(lane) as u64) as u32
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_the_library_at_any_length_and_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(65600).collect();
        for len in (0..3000).chain([8972, 65507]) {
            let whole = &bytes[len % 64..][..len];
            let expected = crc_fast::crc32_iscsi(whole);
            assert_eq!(super::of(whole), expected, "{len} bytes");

            let start = random.usize(..=len.min(80));
            let (one, other) = whole[start..].split_at(random.usize(..=len - start));
            let mut packet = whole[..start].to_vec();
            packet.resize(len, 0);
            assert_eq!(super::fill(&mut packet, start, [one, other].into_iter()), expected, "{len} bytes");
            assert_eq!(packet, whole);
        }
    }
}
