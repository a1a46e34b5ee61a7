//! Chunks as bytes. Everything is a little-endian 64-bit word:
//!
//! ```text
//! version, chunk count, then for each chunk:
//!     range count, then each range of pages: start, end
//!     function count, then each function: role (0 find, 1 step), instruction count, instructions
//! ```

use zerocopy::{FromBytes, IntoBytes};

use super::{Chunk, Chunks, EntryPoint, callee};
use crate::Error;
use ehbpf_ir::Helper;
use ehbpf_ir::bpf::Insn;
use ehbpf_ir::bpf::insn::InsnKind;

/// Increment this when the layout changes, or the signature of `find` or `step`.
const VERSION: u64 = 1;
const ROLES: [EntryPoint; 2] = [EntryPoint::Find, EntryPoint::Step];

impl Chunks {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [VERSION, self.len() as u64].as_bytes().to_vec();
        for chunk in self.iter() {
            bytes.extend((chunk.pages.len() as u64).as_bytes());
            for pages in &chunk.pages {
                bytes.extend([pages.start, pages.end].as_bytes());
            }
            bytes.extend((chunk.functions.len() as u64).as_bytes());
            for (role, insns) in &chunk.functions {
                bytes.extend([*role as u64, insns.len() as u64].as_bytes());
                bytes.extend(insns.as_bytes());
            }
        }
        bytes
    }

    /// Parses chunks. Rejects code that uses a map, or any helper but `bpf_probe_read_user`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let mut reader = WordReader(bytes);
        let chunks =
            (reader.word() == Some(VERSION)).then(|| reader.list(WordReader::chunk)).flatten();
        let chunks =
            chunks.filter(|chunks| reader.0.is_empty() && chunks.iter().all(Chunk::is_sound));
        chunks.map(Self).ok_or(Error::Corrupt("generated code"))
    }
}

struct WordReader<'a>(&'a [u8]);

impl WordReader<'_> {
    fn word<T: FromBytes>(&mut self) -> Option<T> {
        let (word, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(word)
    }

    /// Reads a count and that many items. Every item consumes input, so a corrupt count fails at
    /// the end of the input.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.word::<u64>()?).map(|_| item(self)).collect()
    }

    fn chunk(&mut self) -> Option<Chunk> {
        let pages = self.list(|reader| Some(reader.word()?..reader.word()?))?;
        let functions = self.list(|reader| {
            let role = *ROLES.get(reader.word::<u64>()? as usize)?;
            Some((role, reader.list(WordReader::word)?))
        })?;
        Some(Chunk { pages, functions })
    }
}

impl Chunk {
    fn is_sound(&self) -> bool {
        let is_pure = |caller: usize, insn: Insn| match (callee(insn), insn.kind()) {
            (Some(callee), _) => {
                callee < caller && self.functions[callee].0 == self.functions[caller].0
            }
            (_, Some(InsnKind::Call)) => {
                insn.src() == 0 && insn.imm == Helper::ProbeReadUser as i32
            }
            (_, Some(InsnKind::LoadWide)) => insn.src() == 0,
            _ => true,
        };
        let mut functions = self.functions.iter().enumerate();
        self.pages.iter().all(|pages| !pages.is_empty())
            && self.pages.is_sorted_by(|a, b| a.end <= b.start)
            && ROLES.iter().all(|role| self.functions.iter().any(|function| function.0 == *role))
            && functions.all(|(index, (_, insns))| {
                !insns.is_empty() && insns.iter().all(|&insn| is_pure(index, insn))
            })
    }
}
