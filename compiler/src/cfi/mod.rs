//! Turns `.eh_frame` and `.debug_frame` into rows.
//!
//! gimli parses the entries and instructions, but the rows are computed here, for two reasons: we
//! follow libgcc where gimli reports an error, and `check` uses gimli's evaluation as an
//! independent reference.

mod augmentation;
pub(crate) mod entries;
pub(crate) mod exceptions;
mod expression;
mod state;

use std::ops::Range;

use foldhash::HashMap;
use gimli::{
    BaseAddresses, CallFrameInstruction, CallFrameInstructionIter, CommonInformationEntry,
    EndianSlice, FrameDescriptionEntry, LittleEndian, UnwindOffset, UnwindSection,
};

use crate::Error;
use crate::arch::Arch;
use crate::elf::EhFrame;
use crate::expression::Op;
use crate::rows::{Rows, RuleId};
use crate::rule::{Rule, Source};
pub(crate) use augmentation::without_ignored_letters;
use entries::{Entries, RawEntry};
use state::{CfiEvaluator, RowState};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// A real CIE is a few dozen bytes. A crafted file could overlap long ones, so that the same bytes
/// are run many times.
const MAX_CIE_BYTES: usize = 4096;
/// A parsed CIE is many times its size in the file. The limit is still high, because `.debug_frame`
/// has a CIE for each compilation unit.
const MAX_CIES: usize = 250_000;
const MAX_FDES: usize = 8_000_000;
/// Three bytes of CFI can create a new row with a new rule, so rows and rules need their own
/// limits.
const MAX_ROWS: usize = 32_000_000;
const MAX_RULE_BYTES: usize = 120 << 20;

/// What a section of CFI holds.
#[derive(Default)]
pub(crate) struct Cfi {
    pub rows: Rows,
    /// The code of each FDE, sorted.
    pub functions: Vec<Range<u64>>,
    /// Entries that couldn't be parsed far enough to tell which code they are for.
    pub bad_entries: u64,
}

/// Returns the rows of `.eh_frame` that lie in `code`.
pub(crate) fn eh_frame(arch: Arch, found: &EhFrame, code: &[Range<u64>]) -> Result<Cfi, Error> {
    let bytes = without_ignored_letters(arch, &found.bytes, RawEntry::is_eh_frame_cie);
    let bases = BaseAddresses::default().set_eh_frame(found.address);
    let (mut fdes, broken) = fde_offsets(&bytes, |entry| !entry.is_eh_frame_cie())?;
    fdes.extend(&found.stray_fdes);
    fdes.sort_unstable();
    fdes.dedup();
    let section = eh_frame_section(arch, &bytes);
    CfiParser::new(arch, &section, &bytes, &bases, Source::EhFrame).run(&fdes, broken, code)
}

/// Returns the code of each FDE in `.eh_frame`, sorted by start, without running its instructions.
/// Returns `None` if the section is damaged.
pub(crate) fn function_ranges(
    arch: Arch,
    found: &EhFrame,
    code: &[Range<u64>],
) -> Option<Vec<Range<u64>>> {
    let bytes = without_ignored_letters(arch, &found.bytes, RawEntry::is_eh_frame_cie);
    let bases = BaseAddresses::default().set_eh_frame(found.address);
    let (offsets, broken) = fde_offsets(&bytes, |entry| !entry.is_eh_frame_cie()).ok()?;
    let section = eh_frame_section(arch, &bytes);
    let mut parser = CfiParser::new(arch, &section, &bytes, &bases, Source::EhFrame);
    let mut ranges = Vec::with_capacity(offsets.len());
    for offset in offsets {
        let fde = parser.fde(offset).ok().filter(|_| parser.cies.len() <= MAX_CIES)?;
        ranges.extend(code_of(&fde, code));
    }
    ranges.sort_unstable_by_key(|range| range.start);
    (!broken && found.stray_fdes.is_empty()).then_some(ranges)
}

/// Returns the part of `code` that an FDE covers.
fn code_of(fde: &FrameDescriptionEntry<Reader>, code: &[Range<u64>]) -> Option<Range<u64>> {
    let start = fde.initial_address();
    let segment = code.get(code.partition_point(|range| range.end <= start))?;
    // Linkers leave the FDEs of discarded functions behind, at address 0.
    (segment.start <= start && start != 0 && fde.len() > 0)
        .then(|| start..start.saturating_add(fde.len()).min(segment.end))
}

/// Returns the rows of `.debug_frame` that lie in `code`.
pub(crate) fn debug_frame(arch: Arch, bytes: &[u8], code: &[Range<u64>]) -> Result<Cfi, Error> {
    let bytes = without_ignored_letters(arch, bytes, RawEntry::is_debug_frame_cie);
    let (fdes, broken) = fde_offsets(&bytes, |entry| !entry.is_debug_frame_cie())?;
    let (section, bases) = (debug_frame_section(arch, &bytes), BaseAddresses::default());
    CfiParser::new(arch, &section, &bytes, &bases, Source::DebugFrame).run(&fdes, broken, code)
}

pub(crate) fn eh_frame_section(arch: Arch, bytes: &[u8]) -> gimli::EhFrame<Reader<'_>> {
    let mut section = gimli::EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(vendor(arch));
    section
}

pub(crate) fn debug_frame_section(arch: Arch, bytes: &[u8]) -> gimli::DebugFrame<Reader<'_>> {
    let mut section = gimli::DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(vendor(arch));
    section
}

fn vendor(arch: Arch) -> gimli::Vendor {
    match arch {
        Arch::X86_64 => gimli::Vendor::Default,
        Arch::Aarch64 => gimli::Vendor::AArch64,
    }
}

/// Returns the offset of each FDE, and whether an invalid length ended the section early.
fn fde_offsets(bytes: &[u8], is_fde: fn(&RawEntry) -> bool) -> Result<(Vec<usize>, bool), Error> {
    let mut entries = Entries::new(bytes);
    let mut offsets = Vec::new();
    loop {
        let found = entries.by_ref().filter(is_fde).map(|entry| entry.offset);
        offsets.extend(found.take(MAX_FDES + 1));
        require_at_most(offsets.len(), MAX_FDES, "FDEs")?;
        // Some linkers leave their inputs' terminators in the middle of the section.
        if !entries.skip_terminator() {
            return Ok((offsets, entries.is_broken()));
        }
    }
}

fn require_at_most(count: usize, limit: usize, what: &'static str) -> Result<(), Error> {
    if count > limit { Err(Error::TooMany { what, limit }) } else { Ok(()) }
}

/// Parses the CIE at `offset` in `section`, whose contents are `bytes`. Rejects one that is longer
/// than [`MAX_CIE_BYTES`].
pub(crate) fn short_cie<'a, S: UnwindSection<Reader<'a>>>(
    section: &S,
    bytes: &[u8],
    bases: &BaseAddresses,
    offset: S::Offset,
) -> gimli::Result<CommonInformationEntry<Reader<'a>>> {
    let rest = bytes.get(UnwindOffset::into(offset)..).unwrap_or_default();
    match Entries::new(rest).next() {
        Some(entry) if entry.end > MAX_CIE_BYTES => Err(gimli::Error::UnsupportedOffset),
        _ => section.cie_from_offset(bases, offset),
    }
}

struct Cie<'a> {
    entry: CommonInformationEntry<Reader<'a>>,
    /// The state after the CIE's initial instructions, or `None` if they are invalid.
    initial: Option<RowState>,
}

/// The parts of an FDE that are kept while all FDEs are sorted by address.
struct Fde<'a> {
    code: Range<u64>,
    cie: usize,
    instructions: CallFrameInstructionIter<'a, Reader<'a>>,
}

struct CfiParser<'a, S> {
    arch: Arch,
    section: &'a S,
    bytes: &'a [u8],
    bases: &'a BaseAddresses,
    source: Source,
    cies: HashMap<usize, gimli::Result<Box<Cie<'a>>>>,
    rules: HashMap<RowState, RuleId>,
    rule_bytes: usize,
    rows: Rows,
}

impl<'a, S: UnwindSection<Reader<'a>>> CfiParser<'a, S> {
    fn new(
        arch: Arch,
        section: &'a S,
        bytes: &'a [u8],
        bases: &'a BaseAddresses,
        source: Source,
    ) -> Self {
        Self {
            arch,
            section,
            bytes,
            bases,
            source,
            cies: HashMap::default(),
            rules: HashMap::default(),
            rule_bytes: 0,
            rows: Rows::default(),
        }
    }

    fn run(mut self, offsets: &[usize], broken: bool, code: &[Range<u64>]) -> Result<Cfi, Error> {
        require_at_most(offsets.len(), MAX_FDES, "FDEs")?;
        let mut bad_entries = u64::from(broken);
        let mut fdes = Vec::with_capacity(offsets.len());
        let mut parsed_to = 0;
        for &offset in offsets {
            let fde = (offset >= parsed_to).then(|| self.fde(offset).ok()).flatten();
            require_at_most(self.cies.len(), MAX_CIES, "CIEs")?;
            let Some(fde) = fde else {
                bad_entries += 1;
                continue;
            };
            parsed_to = offset + fde.entry_len();
            if let Some(code) = code_of(&fde, code) {
                fdes.push(Fde {
                    code,
                    cie: fde.cie().offset(),
                    instructions: fde.instructions(self.section, self.bases),
                });
            }
        }
        fdes.sort_by_cached_key(|fde| fde.code.start);
        fdes.dedup_by_key(|fde| fde.code.start);
        fdes.reverse();

        let mut functions = Vec::with_capacity(fdes.len());
        while let Some(fde) = fdes.pop() {
            // Where FDEs overlap, the later one wins, as it does in the runtime's binary search.
            let next = fdes.last().map_or(u64::MAX, |next| next.code.start);
            let mut rest = fde.code.start..fde.code.end.min(next);
            functions.push(rest.clone());
            if self.push_rows(fde, &mut rest).is_none() {
                let rule = self.rows.intern(Rule::Unsupported);
                self.rows.push(rest, rule, self.source);
            }
            require_at_most(self.rows.rows().len(), MAX_ROWS, "rows of CFI")?;
            // Free the FDEs' memory as the rows grow, to lower the peak.
            if fdes.len() < fdes.capacity() / 2 {
                fdes.shrink_to_fit();
            }
        }
        Ok(Cfi { rows: self.rows, functions, bad_entries })
    }

    fn fde(&mut self, offset: usize) -> gimli::Result<FrameDescriptionEntry<Reader<'a>>> {
        let (arch, bytes, cies) = (self.arch, self.bytes, &mut self.cies);
        self.section.fde_from_offset(self.bases, offset.into(), |section, bases, offset| {
            let cie = cies.entry(UnwindOffset::into(offset)).or_insert_with(|| {
                let entry = short_cie(section, bytes, bases, offset)?;
                let initial = initial_state(arch, &entry, section, bases);
                Ok(Box::new(Cie { entry, initial }))
            });
            cie.as_ref().map(|cie| cie.entry.clone()).map_err(|e| *e)
        })
    }

    /// Runs an FDE's instructions and appends its rows. On failure, `rest` is the code that got no
    /// row.
    fn push_rows(&mut self, fde: Fde<'a>, rest: &mut Range<u64>) -> Option<()> {
        let Cie { entry: cie, initial } = &**self.cies.get(&fde.cie)?.as_ref().ok()?;
        let mut machine = CfiEvaluator::starting_at((*initial)?, cie.data_alignment_factor());
        let (code_alignment, encoding) = (cie.code_alignment_factor(), cie.encoding());
        let mut instructions = fde.instructions;
        while !rest.is_empty() {
            let next = match instructions.next().ok()? {
                Some(CallFrameInstruction::AdvanceLoc { delta }) => {
                    rest.start.saturating_add(u64::from(delta).saturating_mul(code_alignment))
                }
                Some(CallFrameInstruction::SetLoc { address }) if address >= rest.start => address,
                Some(instruction) => {
                    machine.execute(instruction)?;
                    continue;
                }
                None => rest.end,
            };
            let end = next.min(rest.end);
            if end > rest.start {
                let rule = self.rule(&machine.state, encoding)?;
                self.rows.push(rest.start..end, rule, self.source);
                rest.start = end;
            }
        }
        Some(())
    }

    /// Interns the rule for a state. Returns `None` once the limit on rows or rules is reached.
    #[inline]
    fn rule(&mut self, state: &RowState, encoding: gimli::Encoding) -> Option<RuleId> {
        if self.rows.rows().len() > MAX_ROWS {
            return None;
        }
        if let Some(&rule) = self.rules.get(state) {
            return Some(rule);
        }
        if self.rule_bytes >= MAX_RULE_BYTES {
            return None;
        }
        let rule = state.rule(self.bytes, encoding);
        self.rule_bytes += size_of::<RowState>() + rule.operations() * size_of::<Op>();
        let rule = self.rows.intern(rule);
        self.rules.insert(*state, rule);
        Some(rule)
    }
}

fn initial_state<'a>(
    arch: Arch,
    cie: &CommonInformationEntry<Reader<'a>>,
    section: &impl UnwindSection<Reader<'a>>,
    bases: &BaseAddresses,
) -> Option<RowState> {
    let mut machine = CfiEvaluator::new(arch, cie);
    let mut instructions = cie.instructions(section, bases);
    while let Some(instruction) = instructions.next().ok()? {
        machine.execute(instruction)?;
    }
    Some(machine.state)
}
