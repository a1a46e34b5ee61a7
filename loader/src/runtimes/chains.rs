//! Turns the words that BPF sends for a thread's Python frames into frames with names.

use std::sync::Arc;

use ehbpf_cpython::{Code, Contents, Ending, Link, Part, PythonFrame, Reader};
use ehbpf_elf::{Elf, ElfAddress};
use ehbpf_runtime::layout::{CodePiece, SampleHeader, link};
use foldhash::HashMap;

use super::{Chains, Interpreter, Runtimes};
use crate::maps::KernelUnwinder;
use crate::process::{AddressSpace, RuntimeAddress, procfs};

/// When the recent code objects take this many bytes, the older ones are dropped.
const MAX_RECENT_BYTES: usize = 4 << 20;

/// The code objects that BPF has sent, by their numbers.
#[derive(Default)]
pub(super) struct Codes {
    recent: HashMap<u32, SentCode>,
    /// BPF has been told to use these no more, but stacks with them may still be on their way.
    older: HashMap<u32, SentCode>,
    recent_bytes: usize,
}

enum SentCode {
    /// No stack has had the code yet.
    Pieces(Box<Pieces>),
    Whole(Arc<Code>),
}

#[derive(Default)]
struct Pieces {
    first_line: i32,
    parts: [Contents; 3],
    /// The address of each part that BPF couldn't read, or 0.
    unread: [u64; 3],
}

impl Runtimes {
    pub fn add_code(&mut self, piece: CodePiece, bytes: Vec<u8>) {
        self.codes.recent_bytes += size_of::<Pieces>() / Part::ALL.len() + bytes.len();
        let sent = self.codes.recent.entry(piece.number).or_insert_with(|| {
            self.codes.older.remove(&piece.number).unwrap_or(SentCode::Pieces(Box::default()))
        });
        let (SentCode::Pieces(pieces), part @ 0..3) = (sent, usize::from(piece.part)) else {
            return;
        };
        (pieces.first_line, pieces.unread[part]) = (piece.first_line, piece.unread);
        let contents = &mut pieces.parts[part];
        (contents.width, contents.is_cut) = (piece.width, piece.is_cut != 0);
        contents.bytes.extend(bytes);
    }

    /// Drops the older code objects if there are many. The ring must have been read since the last call.
    pub fn limit_code(&mut self, unwinder: &KernelUnwinder) {
        if self.codes.recent_bytes > MAX_RECENT_BYTES {
            unwinder.directory.resend_code();
            self.codes =
                Codes { older: std::mem::take(&mut self.codes.recent), ..Codes::default() };
        }
    }

    /// Returns a sample's chains, or `None` unless BPF has read them from the runtime that is in `space`.
    pub fn chains(
        &mut self,
        sample: &SampleHeader,
        space: &AddressSpace,
        words: &[u64],
    ) -> Option<Chains> {
        let interpreter = self.interpreter(space)?;
        self.builds.word(interpreter).filter(|&word| word == sample.runtime)?;
        let mut links = Vec::with_capacity(words.len());
        for &word in words {
            let link = self.codes.link(word, sample.tid, interpreter);
            let is_broken = link.is_none();
            links.push(link.unwrap_or(Link::End(Ending::Broken)));
            if is_broken {
                break;
            }
        }
        Some(links)
    }
}

impl Codes {
    fn link(&mut self, word: u64, tid: u32, interpreter: Interpreter<'_>) -> Option<Link> {
        if word & link::RECORD != 0 {
            return Some(Link::Record(word - link::RECORD));
        }
        let number @ 1.. = (word >> link::CODE_SHIFT) as u32 else {
            return Ending::ALL.into_iter().find(|&ending| ending as u64 == word).map(Link::End);
        };
        let sent = self.recent.get_mut(&number).or_else(|| self.older.get_mut(&number))?;
        if let SentCode::Pieces(pieces) = sent {
            *sent = SentCode::Whole(pieces.finish(tid, interpreter)?.into());
        }
        let SentCode::Whole(code) = sent else { return None };
        let frame = PythonFrame {
            code: code.clone(),
            instruction: (word & link::POSITION_MASK) as i32 - 1,
        };
        Some(Link::Frame { frame, is_idle: word & link::IS_IDLE != 0 })
    }
}

impl Pieces {
    /// Reads the parts that BPF couldn't, and returns the code if that succeeds.
    fn finish(&mut self, tid: u32, interpreter: Interpreter<'_>) -> Option<Code> {
        let layout = &interpreter.description.layout;
        for part in Part::ALL.into_iter().filter(|&part| self.unread[part as usize] != 0) {
            let memory = procfs::Memory::open(tid).ok();
            let read = |address, bytes: &mut [u8]| {
                memory.as_ref().is_some_and(|it| it.read(RuntimeAddress(address), bytes).is_ok())
                    || read_file(interpreter, address, bytes).is_some()
            };
            self.parts[part as usize] =
                Reader::new(layout, read).contents(self.unread[part as usize], part)?;
        }
        Some(Code::new(layout, self.first_line, std::mem::take(&mut self.parts)))
    }
}

/// Reads the interpreter's own data, which outlives its process. The code of the modules that 3.11 and
/// 3.12 start with is there.
fn read_file(interpreter: Interpreter<'_>, address: u64, bytes: &mut [u8]) -> Option<()> {
    let elf = Elf::open(interpreter.binary.contents.as_ref()?.input()).ok()?;
    let contents = elf.contents_from(ElfAddress(address.wrapping_sub(interpreter.bias.0))).ok()?;
    bytes.copy_from_slice(&contents.read(0, bytes.len() as u64).ok()?);
    Some(())
}
