//! The sections that link a file to its debug file or its dwz file, or that embed symbols in it.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ehbpf_elf::limits::max_expanded_size;
use gimli::Reader;

use crate::byte_source::{ByteSource, Slice};
use crate::elf_file::ElfFile;
use crate::error::{Error, ErrorKind, malformed};

const MAX_LINK_BYTES: u64 = 8 << 10;
/// The limit on the size of a file whose CRC is computed. Within this range, the limit depends on
/// how much disk space the file takes.
const CRC_BYTES: Range<u64> = 1 << 30..16 << 30;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 256 << 20;

fn parse_section<T>(
    elf: &ElfFile,
    name: &str,
    parse: fn(&mut Slice) -> gimli::Result<T>,
) -> io::Result<Option<T>> {
    let contents = elf.contents_named(name)?;
    let bytes = contents.read_up_to(0, MAX_LINK_BYTES)?;
    let mut input = Slice::new(&bytes, elf.endian());
    let parsed = (!bytes.is_empty()).then(|| parse(&mut input));
    parsed.transpose().map_err(malformed)
}

fn read_path(input: &mut Slice) -> gimli::Result<PathBuf> {
    Ok(OsStr::from_bytes(&input.read_null_terminated_slice()?).into())
}

/// Reads the file name and the CRC in `.gnu_debuglink`.
pub(super) fn debug_link(elf: &ElfFile) -> io::Result<Option<(PathBuf, u32)>> {
    parse_section(elf, ".gnu_debuglink", |input| {
        let name = read_path(input)?;
        input.skip(3 - name.as_os_str().len() % 4)?;
        Ok((name, input.read_u32()?))
    })
}

/// Reads the path and the ID of the dwz file from `.gnu_debugaltlink`, or from `.debug_sup`, which
/// is its standard form.
pub(super) fn supplement_link(elf: &ElfFile) -> io::Result<Option<(PathBuf, Vec<u8>)>> {
    let gnu =
        parse_section(elf, ".gnu_debugaltlink", |input| Ok((read_path(input)?, input.to_vec())))?;
    gnu.map_or_else(|| debug_sup(elf), |link| Ok(Some(link)))
}

fn debug_sup(elf: &ElfFile) -> io::Result<Option<(PathBuf, Vec<u8>)>> {
    parse_section(elf, ".debug_sup", |input| {
        // Skip the version, and the flag that says whether this file is the supplement.
        input.skip(3)?;
        let path = read_path(input)?;
        let length = input.read_uleb128_u32()?;
        Ok((path, input.split(length as usize)?.to_vec()))
    })
}

/// Fails unless the file has the ID `wanted`, either in `.debug_sup` or as its build ID.
pub(super) fn require_supplement_id(elf: &ElfFile, wanted: &[u8]) -> Result<(), Error> {
    match debug_sup(elf) {
        Ok(Some((path, id))) if id == wanted && path.as_os_str().is_empty() => Ok(()),
        _ => super::require_build_id(elf, wanted),
    }
}

pub(super) fn require_crc(elf: &ElfFile, wanted: Option<u32>) -> Result<(), Error> {
    let crc = crc(elf.input()).map_err(|error| Error::io(&elf.path, error))?;
    if Some(crc) == wanted {
        return Ok(());
    }
    let message = "does not match: its CRC is not the one in the binary's .gnu_debuglink";
    Err(Error::new(ErrorKind::Mismatch, &elf.path, message))
}

fn crc(source: &ByteSource) -> io::Result<u32> {
    let blocks = source.file().and_then(|file| Some(file.metadata().ok()?.blocks()));
    // A huge sparse file is free to make but slow to read, so the limit follows the blocks in use.
    // Some file systems report no blocks, which is why the limit has a floor.
    let most = max_expanded_size(blocks.unwrap_or(0).saturating_mul(512));
    if source.len() > most.clamp(CRC_BYTES.start, CRC_BYTES.end) {
        return Err(malformed("too large, or too sparse, to check against .gnu_debuglink"));
    }
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 64 << 10]);
    let mut reader = source.reader(0);
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(hasher.finalize()),
            size => hasher.update(&buffer[..size]),
        }
    }
}

/// Opens the file's MiniDebugInfo, which is an xz-compressed ELF file of symbols inside
/// `.gnu_debugdata`.
pub(crate) fn mini_debug_info(elf: &ElfFile) -> io::Result<Option<ElfFile>> {
    let compressed = elf.contents_named(".gnu_debugdata")?.into_bytes()?;
    if compressed.is_empty() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    // The xz header chooses the size of the dictionary, so the decoder needs a limit on its memory.
    let kibibytes = (MAX_MINI_DEBUG_INFO_BYTES >> 10) as u32;
    let decoder = lzma_rust2::XzReader::new_mem_limit(compressed.as_slice(), false, kibibytes);
    let limit = max_expanded_size(compressed.len() as u64).min(MAX_MINI_DEBUG_INFO_BYTES);
    if decoder.take(limit + 1).read_to_end(&mut bytes).map_err(malformed)? as u64 > limit {
        return Err(malformed(format!("it expands to more than {} MiB", limit >> 20)));
    }
    let inner = ElfFile::parse(ByteSource::Memory(bytes.into()), &elf.path);
    inner.map(Some).map_err(|_| malformed("it does not contain an ELF file"))
}
