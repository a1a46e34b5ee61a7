//! Decodes HotSpot's compressed streams of numbers.

/// From this version, no byte of a number is 0.
const VERSION_WITHOUT_ZEROS: u64 = 20;
pub(crate) const MAX_NUMBER_BYTES: u64 = 5;
/// A byte from this one up is followed by another.
const CONTINUED: u8 = 192;

pub(crate) struct Stream<'a> {
    bytes: std::slice::Iter<'a, u8>,
    least_byte: u8,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], version: u64) -> Self {
        Self { bytes: bytes.iter(), least_byte: (version >= VERSION_WITHOUT_ZEROS).into() }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.next().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for index in 0..MAX_NUMBER_BYTES {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.least_byte)?) << (6 * index));
            if byte < CONTINUED {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}
