//! CRC32C of packets.
//!
//! `crc-fast` is built for long inputs, and spends most of an Ethernet-sized one on its unaligned ends. On
//! x86-64 there is a shorter way, which can also copy the bytes at no extra cost.

#[cfg(target_arch = "x86_64")]
mod folding;

use crate::sys::copy::spread;

#[inline]
pub fn of(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(sum) = folding::Sum::start(bytes) {
        return sum.finish();
    }
    crc_fast::crc32_iscsi(bytes)
}

/// Fills `packet` from `start` on with the pieces, which fit exactly, and returns the checksum of all of it.
#[inline]
pub fn fill<'a>(packet: &mut [u8], start: usize, pieces: impl Iterator<Item = &'a [u8]>) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(mut sum) = folding::Sum::start(&packet[..start]) {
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
