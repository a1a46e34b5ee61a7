//! Checks an artifact against gimli's evaluation of the CFI, and the CFI against the code.
//!
//! Nothing here uses the rows or rules that the table was built from. Both sides unwind one frame
//! from the same synthetic registers and memory, and must arrive at the same caller.

mod cfi;
mod chunks;
mod reference;
mod synthetic;

use crate::elf::{Image, Input};
use crate::{Artifact, CallFrames, Error, Source, synth};

/// What [`check`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The number of FDEs that gimli evaluated.
    pub fdes: u64,
    /// How many rows those FDEs have.
    pub rows: u64,
    /// The problems, sorted by address. A function has at most one of each kind.
    pub findings: Vec<Finding>,
}

/// One problem that [`check`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of problem.
    pub fault: Fault,
    /// The ELF address of the function, according to its FDE, or 0 if the entry is too broken to
    /// tell.
    pub function: u64,
    /// The first ELF address at which the problem occurs.
    pub address: u64,
    /// What is wrong, as a phrase.
    pub message: String,
}

/// Where the fault of a [`Finding`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fault {
    /// The table or its bytecode doesn't do what the CFI says.
    Table,
    /// A chunk of BPF doesn't do what the table does.
    Chunk,
    /// The binary's CFI breaks DWARF's rules.
    InvalidCfi,
    /// The binary's CFI doesn't agree with its code.
    WrongCfi,
}

impl Fault {
    /// Whether the binary is at fault, and not the artifact.
    pub fn is_in_binary(self) -> bool {
        matches!(self, Self::InvalidCfi | Self::WrongCfi)
    }

    /// Returns the stable name of this kind of fault.
    pub fn token(self) -> &'static str {
        match self {
            Self::Table => "table-mismatch",
            Self::Chunk => "chunk-mismatch",
            Self::InvalidCfi => "invalid-cfi",
            Self::WrongCfi => "wrong-cfi",
        }
    }
}

/// Checks `artifact`, which was compiled from `elf` and `debug_file`, and its chunks if it has any.
pub fn check(
    artifact: &Artifact,
    elf: &dyn Input,
    debug_file: Option<&dyn Input>,
) -> Result<Report, Error> {
    let image = Image::open(elf)?;
    let mut report = Report::default();
    let cfi = CallFrames::read(&image, debug_file)?;
    let stale = synth::stale_debug_frame(&image, &cfi);
    cfi::check_table(artifact, &image, debug_file, &stale, &mut report)?;

    if let Some(chunks) = artifact.chunks() {
        for mut finding in chunks::check_chunks(artifact.table(), chunks) {
            let before =
                &cfi.functions[..cfi.functions.partition_point(|f| f.start <= finding.function)];
            if let Some(function) = before.last().filter(|f| f.contains(&finding.function)) {
                finding.function = function.start;
            }
            report.findings.push(finding);
        }
    }
    let mut wrong = synth::audit(&image, &cfi);
    // Go's `.debug_frame` never says where rbp is saved, and the table doesn't use it.
    wrong.retain(|wrong| artifact.source_at(wrong.address) != Source::Go);
    report.findings.extend(wrong.iter().map(|wrong| Finding {
        fault: Fault::WrongCfi,
        function: wrong.function.start,
        address: wrong.address,
        message: match wrong.instructions {
            1 => wrong.fault.display(image.headers.arch).to_string(),
            count => format!(
                "{} ({count} instructions have a wrong rule)",
                wrong.fault.display(image.headers.arch)
            ),
        },
    }));
    report.findings.sort_by_key(|f| (f.function, f.fault, f.address));
    report.findings.dedup_by_key(|f| (f.function, f.fault));
    Ok(report)
}

/// Storage for gimli's evaluation, with room for deeply nested `DW_CFA_remember_state`.
struct GimliStorage;

impl gimli::UnwindContextStorage<usize> for GimliStorage {
    type Rules = [(gimli::Register, gimli::RegisterRule<usize>); 64];
    type Stack = Box<[gimli::UnwindTableRow<usize, Self>; 192]>;
}
