//! What an endpoint maps of each endpoint that it has links to.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::life::Life;
use super::ready::ReadySet;
use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;
use crate::sys::word::Word;

pub struct Peer {
    pub ready: ReadySet,
    /// Release 0.1.0 has none.
    life: Option<Life>,
    is_death_announced: AtomicBool,
}

impl Peer {
    pub fn new(ready: ReadySet, life: Option<Life>) -> Arc<Self> {
        Arc::new(Self { ready, life, is_death_announced: false.into() })
    }

    #[inline]
    pub fn has_died(&self) -> bool {
        self.life.as_ref().is_some_and(Life::has_ended)
    }
}

/// By the inodes of their files, so that any number of links to one endpoint map those once. It takes both, because
/// an endpoint's other peers have its ready set too, and could pair that with a life word of their own.
#[derive(Default)]
pub struct Peers(FxHashMap<(u64, Option<u64>), Weak<Peer>>);

impl Peers {
    pub fn map(&mut self, ready: &Fd, life: Option<&Fd>) -> io::Result<Arc<Peer>> {
        let inodes = (ready.inode()?, life.map(Fd::inode).transpose()?);
        if let Some(peer) = self.0.get(&inodes).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let ready = ReadySet::new(Mapping::shared(ready, ReadySet::SIZE)?)?;
        let peer = Peer::new(ready, life.map(Life::map).transpose()?);
        self.0.insert(inodes, Arc::downgrade(&peer));
        Ok(peer)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Forgets the peers that no link uses, and returns whether any other has died since the last call.
    pub fn find_deaths(&mut self) -> bool {
        let mut found = false;
        self.0.retain(|_, peer| {
            let peer = peer.upgrade();
            if let Some(Peer { life: Some(life), is_death_announced, .. }) = peer.as_deref()
                && life.has_ended()
                && !is_death_announced.swap(true, Relaxed)
            {
                life.awaited().wake_all();
                found = true;
            }
            peer.is_some()
        });
        found
    }

    /// The life words of the peers whose death would be news, if one sleep can have them all.
    pub fn lives(&self) -> Vec<Word> {
        if self.count() >= Word::MOST {
            return Vec::new();
        }
        let peers = self.0.values().filter_map(Weak::upgrade);
        let living = peers.filter(|peer| !peer.is_death_announced.load(Relaxed));
        living.filter_map(|peer| peer.life.as_ref().map(Life::awaited)).collect()
    }
}
