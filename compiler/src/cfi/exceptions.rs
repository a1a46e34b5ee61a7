//! Finds exception landing pads, in the language-specific data area (LSDA) that an FDE may point
//! to. gimli has no parser for an LSDA.

use std::ops::Range;

use foldhash::HashMap;
use gimli::{
    BaseAddresses, DwEhPe, EndianSlice, LittleEndian, Pointer, Reader as _, UnwindSection,
};

use super::entries::RawEntry;
use super::{MAX_CIES, Reader, eh_frame_section, fde_offsets, short_cie, without_ignored_letters};
use crate::Error;
use crate::elf::{Image, find_eh_frame};

/// This covers every field of an LSDA before its call-site table.
const MAX_HEADER_BYTES: u64 = 40;
const MAX_TABLE_BYTES: u64 = 1 << 20;

/// The code of an FDE, and the address of its LSDA.
type FdeFunction = (Range<u64>, Option<u64>);

/// Returns the functions that `.eh_frame` describes, skipping bad FDEs.
pub(crate) fn functions(image: &Image) -> Result<Vec<FdeFunction>, Error> {
    let Some(found) = find_eh_frame(image)? else { return Ok(Vec::new()) };
    let arch = image.headers.arch;
    let bytes = without_ignored_letters(arch, &found.bytes, RawEntry::is_eh_frame_cie);
    let bases = BaseAddresses::default().set_eh_frame(found.address);
    let (offsets, _) = fde_offsets(&bytes, |entry| !entry.is_eh_frame_cie())?;
    let (section, mut cies) = (eh_frame_section(arch, &bytes), HashMap::default());
    let function = |&offset: &usize| {
        let cie = |section: &_, bases: &_, offset: gimli::EhFrameOffset| {
            if cies.len() == MAX_CIES {
                cies.clear();
            }
            let parse = || short_cie(section, &bytes, bases, offset);
            cies.entry(offset.0).or_insert_with(parse).clone()
        };
        let fde = section.fde_from_offset(&bases, offset.into(), cie).ok()?;
        let lsda = match fde.lsda() {
            Some(Pointer::Direct(address)) => Some(address),
            _ => None,
        };
        Some((fde.initial_address()..fde.initial_address().checked_add(fde.len())?, lsda))
    };
    Ok(offsets.iter().chain(&found.stray_fdes).filter_map(function).collect())
}

/// Returns the landing pads of the function at `start`, one for each call site that has one.
/// Returns `None` if the LSDA is not in the format that GCC and LLVM use.
pub(crate) fn landing_pads(image: &Image, start: u64, lsda: u64) -> Option<Vec<u64>> {
    let bytes = image.read(lsda, MAX_HEADER_BYTES).ok()?;
    let header = &mut EndianSlice::new(&bytes, LittleEndian);
    let base = match DwEhPe(header.read_u8().ok()?) {
        gimli::DW_EH_PE_omit => start,
        encoding => match encoding.application() {
            gimli::DW_EH_PE_absptr => number(header, encoding)?,
            gimli::DW_EH_PE_pcrel => lsda.wrapping_add(1).wrapping_add(number(header, encoding)?),
            _ => return None,
        },
    };
    // Skip the offset of the type table: which exceptions are caught doesn't matter here.
    if DwEhPe(header.read_u8().ok()?) != gimli::DW_EH_PE_omit {
        header.read_uleb128().ok()?;
    }
    let (encoding, length) = (DwEhPe(header.read_u8().ok()?), header.read_uleb128().ok()?);
    let table = lsda.checked_add((bytes.len() - header.len()) as u64)?;
    let bytes = image.read(table, length.min(MAX_TABLE_BYTES)).ok()?;
    let (sites, mut pads) = (&mut EndianSlice::new(&bytes, LittleEndian), Vec::new());
    while !sites.is_empty() {
        let [_start, _length, pad] = [(); 3].map(|()| number(sites, encoding));
        let _action = sites.read_uleb128().ok()?;
        pads.extend(Some(pad?).filter(|&pad| pad != 0).map(|pad| base.wrapping_add(pad)));
    }
    Some(pads)
}

fn number(input: &mut Reader<'_>, encoding: DwEhPe) -> Option<u64> {
    let number = match encoding.format() {
        gimli::DW_EH_PE_uleb128 => input.read_uleb128(),
        gimli::DW_EH_PE_udata4 => input.read_u32().map(u64::from),
        gimli::DW_EH_PE_sdata4 => input.read_i32().map(|number| i64::from(number) as u64),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
            input.read_u64()
        }
        _ => return None,
    };
    number.ok()
}
