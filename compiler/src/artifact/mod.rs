//! The artifact, which holds everything that is compiled from one binary.

mod file;
mod origin;

pub use origin::ArtifactKey;
pub(crate) use origin::HashingInput;

use crate::chunk::Chunks;
use crate::compile::CallFrames;
use crate::elf::{Image, Input};
use crate::rule::{Row, Source};
use crate::table::Table;
use crate::table::layout::RuleKind;
use crate::{Arch, Error};
use origin::Origin;

/// The result of compiling a binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Artifact {
    table: Table,
    /// The addresses at which the rows' source changes. Before the first, it is `.eh_frame`.
    sources: Vec<(u64, Source)>,
    summary: Summary,
    build_id: Option<Vec<u8>>,
    origin: Origin,
    /// The fingerprint of the compiler that made the table.
    compiler: u64,
    /// The BPF for the `code` engine, which is generated only on request.
    chunks: Option<Chunks>,
}

/// Statistics about an artifact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The number of FDEs that describe code.
    pub fdes: u64,
    /// The number of rows, after merging equal neighbours. Gaps don't count.
    pub rows: u64,
    /// The number of distinct rules.
    pub rules: u64,
    /// The number of rows whose CFI can't be used.
    pub unsupported_rows: u64,
    /// The number of CFI entries that are too broken to tell which code they describe.
    pub bad_entries: u64,
    /// The size of `.eh_frame`.
    pub eh_frame_bytes: u64,
    /// Whether the analysis of code without CFI hit its limits, so that some of that code may have
    /// no rules.
    pub is_cut_short: bool,
}

impl Artifact {
    pub(crate) fn new(
        table: Table,
        cfi: &CallFrames,
        build_id: Option<Vec<u8>>,
        origin: Origin,
    ) -> Self {
        let mut sources = Vec::new();
        let mut current = Source::EhFrame;
        for row in cfi.rows.rows() {
            if std::mem::replace(&mut current, row.source) != row.source {
                let start = table.arch().align(row.start);
                sources.pop_if(|last: &mut (u64, Source)| last.0 == start);
                sources.push((start, row.source));
            }
        }
        let words = table.words();
        let mut summary = Summary {
            fdes: cfi.functions.len() as u64,
            rules: table.rule_count() as u64,
            bad_entries: cfi.bad_entries,
            eh_frame_bytes: cfi.eh_frame_bytes,
            is_cut_short: cfi.is_cut_short.get(),
            ..Summary::default()
        };
        table.rule_numbers().filter(|&number| number != 0).for_each(|number| {
            summary.rows += 1;
            summary.unsupported_rows +=
                u64::from(words[number as usize].kind() == RuleKind::Unsupported);
        });
        Self {
            table,
            sources,
            summary,
            build_id: build_id.filter(|id| !id.is_empty()),
            origin,
            compiler: file::COMPILER,
            chunks: None,
        }
    }

    /// The architecture that the binary is built for.
    pub fn arch(&self) -> Arch {
        self.table.arch()
    }

    /// The unwind table.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Statistics about the artifact.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The GNU build ID of the binary.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// Returns whether this exact build of the compiler made the artifact. One from another build
    /// is still valid, but may cover less code.
    #[doc(hidden)]
    pub fn is_current(&self) -> bool {
        self.compiler == file::COMPILER
    }

    /// Returns whether the artifact was compiled from these files. It also matches if it was
    /// compiled with a debug file and none is given. This is much quicker than compiling.
    pub fn matches(
        &self,
        elf: &dyn Input,
        debug_file: Option<&dyn Input>,
    ) -> std::io::Result<bool> {
        self.origin.matches(elf, debug_file)
    }

    /// Returns the two keys that identify the artifact: its binary's key, and a hash of the bytes
    /// that were read from the binary.
    #[doc(hidden)]
    pub fn keys(&self) -> (ArtifactKey, ArtifactKey) {
        (self.origin.key, ArtifactKey::from_digest(self.origin.digest))
    }

    /// The generated BPF, if it has been generated.
    #[doc(hidden)]
    pub fn chunks(&self) -> Option<&Chunks> {
        self.chunks.as_ref()
    }

    /// Generates the BPF for the `code` engine, unless the artifact already has it. This takes far
    /// longer than compiling the table. `elf` is the binary, whose call graph decides which code
    /// shares a chunk.
    pub fn generate_chunks(&mut self, elf: &dyn Input) -> Result<(), Error> {
        if self.chunks.is_none() {
            let chunks = Chunks::compile(&self.table, Some(&Image::open(elf)?));
            self.chunks = Some(chunks.map_err(|error| Error::Internal(error.to_string()))?);
        }
        Ok(())
    }

    /// Returns this artifact with a table that has been amended. It is not for storing.
    pub(crate) fn with_table(&self, table: Table) -> Self {
        Self {
            table,
            sources: Vec::new(),
            summary: Summary { is_cut_short: false, ..self.summary },
            build_id: self.build_id.clone(),
            origin: self.origin.clone(),
            compiler: self.compiler,
            chunks: None,
        }
    }

    /// Returns the source of the row that contains an address.
    pub(crate) fn source_at(&self, address: u64) -> Source {
        let passed = self.sources.partition_point(|change| change.0 <= address);
        self.sources[..passed].last().map_or(Source::EhFrame, |change| change.1)
    }

    /// Decodes every row from the table, in order of address.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.table.ranges().flat_map(move |(mut range, number)| {
            std::iter::from_fn(move || {
                if range.is_empty() {
                    return None;
                }
                let source = self.source_at(range.start);
                let after = &self.sources[self.sources.partition_point(|s| s.0 <= range.start)..];
                let end = after.first().map_or(range.end, |next| next.0.min(range.end));
                Some(Row {
                    start: std::mem::replace(&mut range.start, end),
                    end,
                    rule: self.table.decode(self.table.words()[number as usize])?,
                    source,
                })
            })
        })
    }
}
