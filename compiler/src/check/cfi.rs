//! Compares the table with gimli's rows, at both ends of every row of either.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, FrameDescriptionEntry, UnwindContext, UnwindSection};

use super::reference::{Reader, ReferenceRow};
use super::synthetic::{StepResult, SyntheticState};
use super::{Fault, Finding, GimliStorage, Report};
use crate::cfi::entries::RawEntry;
use crate::cfi::{debug_frame_section, eh_frame_section, short_cie, without_ignored_letters};
use crate::elf::{Image, Input, find_eh_frame};
use crate::{Artifact, Error, Rule, Source};

pub(super) fn check_table(
    artifact: &Artifact,
    image: &Image,
    debug_file: Option<&dyn Input>,
    stale: &[Range<u64>],
    report: &mut Report,
) -> Result<(), Error> {
    let arch = image.headers.arch;
    let mut checker = TableChecker {
        artifact,
        code: image.headers.code(),
        rows: artifact.table().ranges().map(|(range, _)| range).collect(),
        covered: Vec::new(),
        stale,
        read_all: true,
        report,
    };
    if let Some(found) = find_eh_frame(image)? {
        let bytes = without_ignored_letters(arch, &found.bytes, RawEntry::is_eh_frame_cie);
        let section = eh_frame_section(arch, &bytes);
        let bases = BaseAddresses::default().set_eh_frame(found.address);
        checker.section(&section, &bytes, &bases, Source::EhFrame);
    }
    let debug_image = debug_file.and_then(|file| Image::open(file).ok());
    for image in std::iter::once(image).chain(&debug_image) {
        if let Some(bytes) =
            image.debug_frame().map(|section| image.section_data(section)).transpose()?
        {
            let bytes = without_ignored_letters(arch, &bytes, RawEntry::is_debug_frame_cie);
            let section = debug_frame_section(arch, &bytes);
            checker.section(&section, &bytes, &BaseAddresses::default(), Source::DebugFrame);
        }
    }
    // gimli stops at an entry of length zero, whereas the compiler finds further FDEs through
    // `.eh_frame_hdr`.
    if artifact.summary().bad_entries > 0 {
        checker.bad_entries();
    } else if checker.read_all {
        checker.invented_rows();
    }
    Ok(())
}

struct TableChecker<'c> {
    artifact: &'c Artifact,
    code: Vec<Range<u64>>,
    /// The address range of each of the table's rows.
    rows: Vec<Range<u64>>,
    /// The code of the FDEs so far, sorted.
    covered: Vec<Range<u64>>,
    /// The code whose `.debug_frame` the compiler drops, sorted.
    stale: &'c [Range<u64>],
    /// Whether gimli could parse every entry.
    read_all: bool,
    report: &'c mut Report,
}

impl TableChecker<'_> {
    fn section<'a, S: UnwindSection<Reader<'a>>>(
        &mut self,
        section: &S,
        bytes: &[u8],
        bases: &BaseAddresses,
        source: Source,
    ) {
        let (arch, fdes) = (self.artifact.arch(), self.fdes(section, bytes, bases, source));
        let mut context = UnwindContext::<usize, GimliStorage>::new_in();
        let mut covered = Vec::new();
        for (index, fde) in fdes.iter().enumerate() {
            let function = fde.initial_address();
            let Some(segment) = holder(&self.code, function) else {
                continue;
            };
            let next = fdes.get(index + 1).map_or(u64::MAX, |next| next.initial_address());
            let end = function.saturating_add(fde.len()).min(next).min(segment.end);
            covered.push(arch.align(function)..arch.align(end));
            self.report.fdes += 1;

            let mut address = function;
            let result = fde.rows(section, bases, &mut context).and_then(|mut rows| {
                while let Some(row) = rows.next_row()?.filter(|_| address < end) {
                    let next = row.end_address().clamp(address, end);
                    let range = arch.align(address)..arch.align(next);
                    address = next;
                    self.row(function, range, &ReferenceRow { section, cie: fde.cie(), row });
                }
                Ok(())
            });
            if let Err(error) = result {
                self.find(
                    Fault::InvalidCfi,
                    function,
                    address,
                    format!("its FDE can't be evaluated: {error}"),
                );
            }
        }
        self.covered.append(&mut covered);
        self.covered.sort_by_key(|range| range.start);
        self.covered.dedup_by(|next, kept| {
            next.start <= kept.end && {
                kept.end = kept.end.max(next.end);
                true
            }
        });
    }

    /// Returns the section's FDEs, sorted by address. Of those that start at the same address, only
    /// the first is kept.
    fn fdes<'a, S: UnwindSection<Reader<'a>>>(
        &mut self,
        section: &S,
        bytes: &[u8],
        bases: &BaseAddresses,
        source: Source,
    ) -> Vec<FrameDescriptionEntry<Reader<'a>>> {
        let mut fdes = Vec::new();
        let mut entries = section.entries(bases);
        while let Some(entry) = entries.next().transpose() {
            let fde = match entry {
                Ok(CieOrFde::Cie(_)) => continue,
                Ok(CieOrFde::Fde(partial)) => {
                    partial.parse(|section, bases, at| short_cie(section, bytes, bases, at))
                }
                Err(error) => Err(error),
            };
            match fde {
                Ok(fde) if fde.initial_address() == 0 || fde.len() == 0 => {}
                Ok(fde) => fdes.push(fde),
                Err(error) => {
                    self.read_all = false;
                    self.find(
                        Fault::InvalidCfi,
                        0,
                        0,
                        format!("an entry of .{source} can't be parsed: {error}"),
                    );
                }
            }
        }
        fdes.sort_by_key(|fde| fde.initial_address());
        fdes.dedup_by_key(|fde| fde.initial_address());
        fdes
    }

    fn row<'a, S: UnwindSection<Reader<'a>>>(
        &mut self,
        function: u64,
        range: Range<u64>,
        reference: &ReferenceRow<'a, '_, S>,
    ) {
        if range.is_empty() {
            return;
        }
        self.report.rows += 1;
        let arch = self.artifact.arch();
        let mut addresses = vec![range.start, range.end - (1 << arch.instruction_shift())];
        let first = self.rows.partition_point(|row| row.end <= range.start);
        let rows = self.rows[first..].iter().take_while(|row| row.start < range.end);
        addresses.extend(rows.flat_map(|row| [row.start, row.end]).filter(|a| range.contains(a)));
        addresses.sort_unstable();
        addresses.dedup();
        let ends = addresses.into_iter().map(|address| SyntheticState::new(arch, address, 0));
        let inside =
            reference.has_expression().then(|| SyntheticState::for_expression(arch, range));

        for input in ends.chain(inside.into_iter().flatten()) {
            // An earlier section takes precedence.
            if holder(&self.covered, input.address).is_some() {
                continue;
            }
            let Some(expected) = reference.step(&input) else {
                continue;
            };
            let got = input.step(self.artifact.table());

            if expected == StepResult::Failed {
                let message = "its CFI gives no return address or no stack pointer".into();
                return self.find(Fault::InvalidCfi, function, input.address, message);
            }
            if got != expected
                && !self.is_overruled(input.address)
                && !(got == StepResult::Refused && input.is_implausible(&expected))
            {
                let message = format!("the table gives {}", got.difference(arch, &expected));
                return self.find(Fault::Table, function, input.address, message);
            }
        }
    }

    /// Returns whether the compiler replaced the CFI at this address with a rule that it derived
    /// from the code.
    fn is_overruled(&self, address: u64) -> bool {
        match self.artifact.table().lookup(address) {
            Some(Rule::Frame(frame)) if frame.outermost => true,
            Some(_) => !is_cfi(self.artifact.source_at(address)),
            None if holder(self.stale, address).is_some() => true,
            // A Go binary's `.debug_frame` is dropped entirely, even where no rule replaces it.
            None => self.artifact.source_at(address) == Source::Go,
        }
    }

    /// Reports the entries that the compiler couldn't read, unless gimli has already reported
    /// invalid CFI.
    fn bad_entries(&mut self) {
        let findings = &self.report.findings;
        if !findings.iter().any(|f| f.fault == Fault::InvalidCfi) {
            let count = self.artifact.summary().bad_entries;
            let message = format!("some of its CFI can't be read (whole entries: {count})");
            self.find(Fault::InvalidCfi, 0, 0, message);
        }
    }

    /// Finds rows that claim to come from CFI where there is none.
    fn invented_rows(&mut self) {
        for row in self.artifact.rows().filter(|row| is_cfi(row.source)) {
            let covered_to = holder(&self.covered, row.start).map_or(row.start, |range| range.end);
            if covered_to < row.end {
                self.find(
                    Fault::Table,
                    row.start,
                    covered_to,
                    "the table has a row where there is no FDE".into(),
                );
            }
        }
    }

    fn find(&mut self, fault: Fault, function: u64, address: u64, message: String) {
        self.report.findings.push(Finding { fault, function, address, message });
    }
}

fn is_cfi(source: Source) -> bool {
    matches!(source, Source::EhFrame | Source::DebugFrame)
}

fn holder(sorted: &[Range<u64>], address: u64) -> Option<&Range<u64>> {
    let range = sorted.get(sorted.partition_point(|range| range.end <= address))?;
    range.contains(&address).then_some(range)
}
