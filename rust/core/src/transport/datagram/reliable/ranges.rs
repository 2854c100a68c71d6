//! A set of numbers, kept as sorted runs.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Default)]
pub struct Ranges(VecDeque<Range<u64>>);

impl Ranges {
    #[inline]
    pub fn insert(&mut self, mut new: Range<u64>) {
        match self.0.back_mut() {
            Some(last) if last.end == new.start => last.end = new.end,
            _ => {
                let first = self.0.partition_point(|run| run.end < new.start);
                let past = self.0.partition_point(|run| run.start <= new.end);
                for run in self.0.drain(first..past) {
                    new = new.start.min(run.start)..new.end.max(run.end);
                }
                self.0.insert(first, new);
            }
        }
    }

    /// Removes every number below `floor`.
    #[inline]
    pub fn trim(&mut self, floor: u64) {
        while let Some(first) = self.0.front_mut() {
            if first.end > floor {
                first.start = first.start.max(floor);
                return;
            }
            self.0.pop_front();
        }
    }

    /// Removes and returns the first run if it starts at or below `at`.
    #[inline]
    pub fn pop_reaching(&mut self, at: u64) -> Option<Range<u64>> {
        self.first().filter(|first| first.start <= at).and_then(|_| self.0.pop_front())
    }

    #[inline]
    pub fn first(&self) -> Option<Range<u64>> {
        self.0.front().cloned()
    }

    pub fn runs(&self) -> impl DoubleEndedIterator<Item = &Range<u64>> + ExactSizeIterator {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn behaves_like_a_set(steps in prop::collection::vec((any::<bool>(), 0..60u64, 1..8u64), 0..60)) {
            let (mut ranges, mut model) = (Ranges::default(), BTreeSet::new());
            for (trim, start, len) in steps {
                if trim {
                    ranges.trim(start / 2);
                    model.retain(|&number| number >= start / 2);
                } else {
                    ranges.insert(start..start + len);
                    model.extend(start..start + len);
                }
                prop_assert!(ranges.runs().cloned().flatten().eq(model.iter().copied()));
                prop_assert!(ranges.runs().zip(ranges.runs().skip(1)).all(|(low, high)| low.end < high.start));
            }
        }
    }
}
