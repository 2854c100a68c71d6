//! A fuzzer's bytes as a series of choices. Once they run out, every choice is zero.

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let (head, rest) = self.0.split_at(most.min(self.0.len()));
        self.0 = rest;
        head
    }

    fn integer(&mut self, width: usize) -> u64 {
        self.bytes(width).iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }

    pub fn byte(&mut self) -> u8 {
        self.integer(1) as u8
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    /// Any number, but most often a small one, or one near a power of two or near `plausible`.
    pub fn number(&mut self, plausible: u64) -> u64 {
        let form = self.byte();
        let near = |centre: u64| centre.wrapping_add(u64::from(form >> 3)).wrapping_sub(16);
        match form % 8 {
            0 | 1 => plausible,
            2 => near(plausible),
            3 => u64::from(form >> 3),
            4 => self.integer(2),
            5 => self.integer(2) * 16,
            6 => near(1_u64.checked_shl(u32::from(self.byte() % 65)).unwrap_or(0)),
            _ => self.integer(8),
        }
    }

    /// A record's header: mostly of a real kind.
    pub fn record(&mut self) -> u64 {
        let (kind, plausible) =
            self.pick(&[(1, 8), (2, 5000), (2, 16), (3, 8), (4, 0), (5, 0), (0, 0), (6, 0)]);
        self.number(plausible) << 8 | kind
    }
}
