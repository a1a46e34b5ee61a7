//! Compiles an ELF file to its artifact.

use std::cell::Cell;
use std::ops::Range;

use crate::artifact::HashingInput;
use crate::elf::{Image, Input, find_eh_frame};
use crate::rows::Rows;
use crate::{Artifact, Error, Table, cfi};

/// Compiles the bytes of an executable or shared library.
pub fn compile(elf: &[u8]) -> Result<Artifact, Error> {
    compile_from(&elf, None)
}

/// Compiles an executable or shared library, reading only the parts that are needed.
///
/// `debug_file` is its separate debug file, whose `.debug_frame` covers code that has no other CFI.
pub fn compile_from(elf: &dyn Input, debug_file: Option<&dyn Input>) -> Result<Artifact, Error> {
    compile_with(elf, debug_file, Analysis::UpFront)
}

/// When a binary's code with no CFI is analysed, if there is a great deal of it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Analysis {
    UpFront,
    /// The artifact is [cut short](crate::Summary::is_cut_short), and is to be
    /// [amended](crate::amend) where stacks reach.
    OnDemand,
}

#[doc(hidden)]
pub fn compile_with(
    elf: &dyn Input,
    debug_file: Option<&dyn Input>,
    analysis: Analysis,
) -> Result<Artifact, Error> {
    let elf = HashingInput::new(elf)?;
    let image = Image::open(&elf)?;
    image.require_code()?;
    let code = image.headers.code();
    let mut cfi = CallFrames::read(&image, debug_file)?;
    crate::synth::complete_with(&image, &mut cfi, analysis);
    let table = Table::build(image.headers.arch, &cfi.rows, &code)?;
    Ok(Artifact::new(table, &cfi, image.headers.build_id, elf.finish(debug_file)?))
}

/// The rows and functions from all of a binary's CFI.
#[doc(hidden)]
#[derive(Default)]
pub struct CallFrames {
    pub rows: Rows,
    /// The code of each FDE, sorted.
    pub functions: Vec<Range<u64>>,
    pub bad_entries: u64,
    pub eh_frame_bytes: u64,
    pub has_debug_frame: bool,
    /// Set when an analysis of the code without CFI hits a limit.
    pub is_cut_short: Cell<bool>,
}

impl CallFrames {
    pub fn read(image: &Image, debug_file: Option<&dyn Input>) -> Result<Self, Error> {
        let (arch, code) = (image.headers.arch, image.headers.code());
        let mut all = Self::default();
        if let Some(found) = find_eh_frame(image)? {
            let cfi = cfi::eh_frame(arch, &found, &code)?;
            all = Self {
                rows: cfi.rows,
                functions: cfi.functions,
                bad_entries: cfi.bad_entries,
                eh_frame_bytes: found.bytes.len() as u64,
                ..all
            };
        }
        let debug_image = debug_file.and_then(|file| Image::open(file).ok());
        for image in std::iter::once(image).chain(&debug_image) {
            let Some(section) = image.debug_frame() else {
                continue;
            };
            let Ok(bytes) = image.section_data(section) else {
                all.bad_entries += 1;
                continue;
            };
            let mut cfi = cfi::debug_frame(arch, &bytes, &code)?;
            cfi.functions.retain(|function| all.rows.find(function.start).is_none());
            all.functions.append(&mut cfi.functions);
            all.functions.sort_by_key(|function| function.start);
            all.rows.fill(&cfi.rows);
            all.has_debug_frame = true;
            all.bad_entries += cfi.bad_entries;
        }
        Ok(all)
    }
}
