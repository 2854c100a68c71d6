//! The links that are being set up, and the parcels of files that their ends exchange.
//!
//! A parcel holds the sender's ready set, the segment and the sender's life word. A client has no segment to give,
//! and repeats its ready set in that place. Each parcel's token is the receiver's connection id.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::mailbox::{self, Mailbox};
use super::peer::{Peer, Peers};
use super::segment::Segment;
use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;

/// Well above the segment of the largest window.
pub const MAX_SEGMENT: usize = 1 << 33;

#[derive(Default)]
pub struct Pending {
    pub link: Option<Arc<Segment>>,
    parcel: Option<io::Result<Parcel>>,
}

pub struct Parcel {
    peer: Arc<Peer>,
    /// Only a client, which has no link yet, maps one.
    pub segment: Option<Mapping>,
    is_from_same_user: bool,
}

impl Parcel {
    pub fn give_to(self, link: &Segment) {
        link.is_parcel_of_our_user.store(self.is_from_same_user, Relaxed);
        link.peer.get_or_init(|| self.peer);
    }
}

pub struct Setup {
    mailbox: Mailbox,
    ready_file: Fd,
    life_file: Fd,
    pub pending: FxHashMap<u64, Pending>,
    pub peers: Peers,
}

pub fn missing() -> io::Error {
    io::Error::other("the peer's shared memory did not arrive; is this process out of descriptors?")
}

impl Setup {
    pub fn new(endpoint: u64, ready_file: Fd, life_file: Fd) -> io::Result<Self> {
        let (pending, peers) = Default::default();
        Ok(Self { mailbox: Mailbox::open(endpoint)?, ready_file, life_file, pending, peers })
    }

    /// Returns whether the receiver's user is ours.
    pub fn post(&self, endpoint: u64, token: u64, segment: Option<&Fd>) -> io::Result<bool> {
        let files = [&self.ready_file, segment.unwrap_or(&self.ready_file), &self.life_file];
        mailbox::post(endpoint, token, &files)
    }

    /// Fails unless this many descriptors are free.
    pub fn check_descriptors(&self, count: usize) -> io::Result<()> {
        (0..count).map(|_| self.ready_file.duplicate()).collect::<io::Result<Vec<_>>>().map(drop)
    }

    /// Unpacks the parcels that have come. A listener's stays in the mailbox while there is no memory to map it.
    pub fn collect(&mut self) {
        let Self { mailbox, pending, peers, .. } = self;
        mailbox.collect(|token, files, sender| {
            let Some(waiting) = pending.get_mut(&token).filter(|waiting| waiting.parcel.is_none()) else {
                return true;
            };
            let is_client = waiting.link.is_none();
            let parcel = files.map(|files| unpack(peers, files, sender, is_client));
            let lacks_memory = |error: &io::Error| error.kind() == io::ErrorKind::OutOfMemory;
            waiting.parcel = parcel.filter(|parcel| is_client || !parcel.as_ref().is_err_and(lacks_memory));
            waiting.parcel.is_some()
        });
    }

    /// `None` if it has not come, or cannot be unpacked at present.
    pub fn take_parcel(&mut self, id: u64) -> Option<io::Result<Parcel>> {
        self.take_collected(id).or_else(|| {
            self.collect();
            self.take_collected(id)
        })
    }

    pub fn take_collected(&mut self, id: u64) -> Option<io::Result<Parcel>> {
        self.pending.get_mut(&id)?.parcel.take()
    }
}

fn unpack(peers: &mut Peers, files: &[Fd], sender: &Fd, is_client: bool) -> io::Result<Parcel> {
    let peer = peers.map(files.first().ok_or_else(missing)?, files.get(2))?;
    let segment = files.get(1).filter(|_| is_client).map(|file| Mapping::shared(file, MAX_SEGMENT));
    let is_from_same_user = mailbox::is_same_user(sender);
    Ok(Parcel { peer, segment: segment.transpose()?, is_from_same_user })
}
