//! What makes a recording take a stack.

pub enum Source {
    /// A clock, this many times in a second of CPU time.
    Cpu { frequency: u32 },
}
