//! Seeded random numbers, for the generators that `verifier-tests` shares.

const EDGE_CASES: [u64; 12] = [
    0,
    1,
    2,
    63,
    64,
    255,
    0x7fff_ffff,
    0x8000_0000,
    0xffff_ffff,
    1 << 63,
    -0x8000_0000_i64 as u64,
    u64::MAX,
];

pub struct Generator(pub u64);

impl Generator {
    /// SplitMix64.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn number(&mut self) -> u64 {
        match self.below(3) {
            0 => self.pick(&EDGE_CASES),
            _ => self.word() >> self.below(64),
        }
    }
}
