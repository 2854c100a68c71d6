//! A message that keeps the bounds of its parts: a table of their lengths, and then each at an aligned place.

use std::ops::Range;

use crate::aligned::{ALIGNMENT, Aligned, Share};
use crate::{Error, Result};

pub const MOST_FRAMES: usize = 1 << 20;
/// The mark, and the number of frames.
const HEAD: usize = 8;

/// What the frames are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Frames,
    /// A pickle, and then its buffers.
    Object,
}

impl Content {
    fn mark(self) -> [u8; 4] {
        match self {
            Self::Frames => *b"\x89bwF",
            Self::Object => *b"\x89bwO",
        }
    }
}

/// What stands between the table or a frame of this length, and the next frame. Even an empty frame takes room, so
/// that the memory which a message costs follows its length.
#[inline]
pub fn padding(len: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..if len == 0 { ALIGNMENT } else { len.wrapping_neg() % ALIGNMENT }]
}

/// The start of a message, for at most `MOST_FRAMES` lengths.
pub fn table(content: Content, lens: impl ExactSizeIterator<Item = usize>) -> Result<Vec<u8>> {
    let (mut table, size) = (Vec::new(), HEAD + 8 * lens.len());
    table.try_reserve_exact(size).map_err(|_| Error::NoMemory(size))?;
    table.extend_from_slice(&content.mark());
    table.extend_from_slice(&(lens.len() as u32).to_le_bytes());
    lens.for_each(|len| table.extend_from_slice(&(len as u64).to_le_bytes()));
    Ok(table)
}

/// Where the table says that the frames lie. Sums saturate, so those of a false table lie beyond any message.
fn places(lens: impl ExactSizeIterator<Item = [u8; 8]>) -> impl Iterator<Item = Range<usize>> {
    let mut last = 0..HEAD + 8 * lens.len();
    lens.map(move |len| {
        let start = last.end.saturating_add(padding(last.len()).len());
        last = start..start.saturating_add(u64::from_le_bytes(len) as usize);
        last.clone()
    })
}

fn lens(message: &[u8]) -> Option<&[[u8; 8]]> {
    let count = u32::from_le_bytes(*message.get(4..)?.first_chunk()?) as usize;
    message[HEAD..].as_chunks().0.get(..count).filter(|_| count <= MOST_FRAMES)
}

/// Allocates nothing, whatever the table says.
#[inline]
pub fn check(message: &[u8], wanted: Content) -> Result<()> {
    let found = [Content::Frames, Content::Object].into_iter().find(|it| message.starts_with(&it.mark()));
    let adds_up = |lens: &[[u8; 8]]| match places(lens.iter().copied()).last() {
        Some(last) => last.end == message.len(),
        None => wanted == Content::Frames && message.len() == HEAD,
    };
    Err(Error::Unexpected(match found {
        Some(_) if found == Some(wanted) && lens(message).is_some_and(adds_up) => return Ok(()),
        Some(_) if found == Some(wanted) => {
            "has a table of frames that does not match its length. It stays for recv"
        }
        Some(Content::Frames) => "was sent by send_frames. It stays for recv_frames",
        Some(Content::Object) => "was sent by send_object. It stays for recv_object, or for recv as bytes",
        None => "is plain bytes, not frames or an object. It stays for recv",
    }))
}

/// The frame of a message that has passed `check`, if it has only one.
#[inline]
pub fn only(message: &[u8]) -> Option<&[u8]> {
    message.get(ALIGNMENT..).filter(|_| lens(message).is_some_and(|lens| lens.len() == 1))
}

/// The frames of a message that has passed `check`.
pub fn split(message: Aligned) -> Result<impl Iterator<Item = Share>> {
    let (lens, mut copy) = (lens(&message).unwrap_or_default(), Vec::new());
    copy.try_reserve_exact(lens.len()).map_err(|_| Error::NoMemory(8 * lens.len()))?;
    copy.extend_from_slice(lens);
    Ok(Share::split(message, places(copy.into_iter())))
}
