//! The connections by id. A run of calls on one connection skips the hashing.

use rustc_hash::FxHashMap;

use super::Entry;

#[derive(Default)]
pub(super) struct Entries {
    /// Without gaps: the last one moves into the place of one that is removed.
    list: Vec<(u64, Box<Entry>)>,
    places: FxHashMap<u64, usize>,
    recent: usize,
}

impl Entries {
    pub fn get(&self, id: &u64) -> Option<&Entry> {
        Some(&self.list[*self.places.get(id)?].1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: &u64) -> Option<&mut Entry> {
        if self.list.get(self.recent).is_none_or(|(recent, _)| recent != id) {
            self.recent = *self.places.get(id)?;
        }
        Some(&mut self.list[self.recent].1)
    }

    /// Does nothing if the id is taken.
    pub fn add(&mut self, id: u64, entry: Entry) {
        self.places.entry(id).or_insert_with(|| {
            self.list.push((id, Box::new(entry)));
            self.list.len() - 1
        });
    }

    pub fn remove(&mut self, id: &u64) -> Option<Box<Entry>> {
        let place = self.places.remove(id)?;
        let (_, entry) = self.list.swap_remove(place);
        if let Some((moved, _)) = self.list.get(place) {
            self.places.insert(*moved, place);
        }
        Some(entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&u64, &Entry)> {
        self.list.iter().map(|(id, entry)| (id, &**entry))
    }

    pub fn values(&self) -> impl Iterator<Item = &Entry> {
        self.iter().map(|(_, entry)| entry)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.list.iter_mut().map(|(_, entry)| &mut **entry)
    }
}
