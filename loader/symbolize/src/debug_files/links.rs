//! The sections by which a file points to, or holds, another.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use gimli::{EndianSlice, Reader, RunTimeEndian};

use crate::elf::{Elf, Source};
use crate::error::{Error, ErrorKind, malformed};
use crate::limits;

const MAX_LINK_BYTES: u64 = 8 << 10;
/// A file's CRC is worked out if it is below the first size, and never if it is above the second.
const CRC_BYTES: Range<u64> = 1 << 30..16 << 30;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 256 << 20;

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;

fn parse_section<T>(
    elf: &Elf,
    name: &str,
    parse: fn(&mut Slice) -> gimli::Result<T>,
) -> io::Result<Option<T>> {
    let bytes = elf.contents_named(name)?.read_up_to(0, MAX_LINK_BYTES)?;
    let mut input = Slice::new(&bytes, elf.layout.gimli_endian());
    let parsed = (!bytes.is_empty()).then(|| parse(&mut input));
    parsed.transpose().map_err(malformed)
}

fn read_path(input: &mut Slice) -> gimli::Result<PathBuf> {
    Ok(OsStr::from_bytes(&input.read_null_terminated_slice()?).into())
}

/// The name and CRC in `.gnu_debuglink`.
pub(super) fn debug_link(elf: &Elf) -> io::Result<Option<(PathBuf, u32)>> {
    parse_section(elf, ".gnu_debuglink", |input| {
        let name = read_path(input)?;
        input.skip(3 - name.as_os_str().len() % 4)?;
        Ok((name, input.read_u32()?))
    })
}

/// The path and ID in `.gnu_debugaltlink`, or in `.debug_sup`, its standard form.
pub(super) fn supplement_link(elf: &Elf) -> io::Result<Option<(PathBuf, Vec<u8>)>> {
    let gnu =
        parse_section(elf, ".gnu_debugaltlink", |input| Ok((read_path(input)?, input.to_vec())))?;
    gnu.map_or_else(|| debug_sup(elf), |link| Ok(Some(link)))
}

fn debug_sup(elf: &Elf) -> io::Result<Option<(PathBuf, Vec<u8>)>> {
    parse_section(elf, ".debug_sup", |input| {
        // A version, and whether this file is the supplement.
        input.skip(3)?;
        let path = read_path(input)?;
        let length = input.read_uleb128_u32()?;
        Ok((path, input.split(length as usize)?.to_vec()))
    })
}

pub(super) fn require_supplement_id(elf: &Elf, wanted: &[u8]) -> Result<(), Error> {
    match debug_sup(elf) {
        Ok(Some((path, id))) if id == wanted && path.as_os_str().is_empty() => Ok(()),
        _ => super::require_build_id(elf, wanted),
    }
}

pub(super) fn require_crc(elf: &Elf, wanted: Option<u32>) -> Result<(), Error> {
    let crc = crc(elf.source.clone()).map_err(|error| Error::io(&elf.path, error))?;
    if Some(crc) == wanted {
        return Ok(());
    }
    let message = "does not match: its CRC is not the one in the binary's .gnu_debuglink";
    Err(Error::new(ErrorKind::Mismatch, &elf.path, message))
}

fn crc(mut source: Source) -> io::Result<u32> {
    let blocks = source.file().and_then(|file| Some(file.metadata().ok()?.blocks()));
    // Holes cost their maker nothing. Some file systems give no count of blocks.
    let most = limits::most_from(blocks.unwrap_or(0).saturating_mul(512));
    if source.len() > most.clamp(CRC_BYTES.start, CRC_BYTES.end) {
        return Err(malformed("too large, or too sparse, to check against .gnu_debuglink"));
    }
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 64 << 10]);
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(hasher.finalize()),
            size => hasher.update(&buffer[..size]),
        }
    }
}

/// MiniDebugInfo: an xz-compressed ELF file of symbols, inside `.gnu_debugdata`.
pub(crate) fn mini_debug_info(elf: &Elf) -> io::Result<Option<Elf>> {
    let compressed = elf.contents_named(".gnu_debugdata")?.into_bytes()?;
    if compressed.is_empty() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    // Its header chooses the size of the dictionary.
    let kibibytes = (MAX_MINI_DEBUG_INFO_BYTES >> 10) as u32;
    let decoder = lzma_rust2::XzReader::new_mem_limit(compressed.as_slice(), false, kibibytes);
    let limit = limits::most_from(compressed.len() as u64).min(MAX_MINI_DEBUG_INFO_BYTES);
    if decoder.take(limit + 1).read_to_end(&mut bytes).map_err(malformed)? as u64 > limit {
        return Err(malformed(format!("it expands to more than {} MiB", limit >> 20)));
    }
    let inner = Elf::parse(Source::from_bytes(bytes.into()), &elf.path);
    inner.map(Some).map_err(|_| malformed("it holds no ELF file"))
}
