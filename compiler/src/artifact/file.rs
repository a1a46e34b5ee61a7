//! The artifact as a file. docs/reference/artifacts.md describes the format.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::origin::{ArtifactKey, ByteRange, Digest, Origin};
use super::{Artifact, Summary};
use crate::chunk::Chunks;
use crate::{Error, Source, Table};

const MAGIC: [u8; 8] = *b"ehbpfart";
const FORMAT: u32 = 1;
pub(super) const COMPILER: u64 = match u64::from_str_radix(env!("COMPILER_FINGERPRINT"), 10) {
    Ok(fingerprint) => fingerprint,
    Err(_) => panic!("build.rs must set COMPILER_FINGERPRINT to a number"),
};
/// A bit in the optional flags byte after the sections. It stores [`Summary::is_cut_short`].
const CUT_SHORT: u8 = 1;
const CORRUPT: Error = Error::Corrupt("artifact");

/// The start of an artifact's file, which is the same in every version of the format.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    format: U32,
    /// The CRC-32 of all that follows.
    checksum: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ArtifactHeader {
    compiler: U64,
    key: U64,
    digest: Digest,
    debug_digest: Digest,
    /// The summary's fields, in the order of [`figures`].
    summary: [U64; 6],
    /// The lengths of the sections that follow: table, parts, sources, build ID, chunks.
    lengths: [U64; 5],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SourceChange {
    address: U64,
    source: u8,
}

impl Artifact {
    /// How many bytes of a file [`Artifact::peek_key`] needs.
    #[doc(hidden)]
    pub const HEADER_BYTES: usize = size_of::<Preamble>() + size_of::<ArtifactHeader>();

    /// Serializes the artifact. The same binary always produces the same bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let change = |&(address, source): &(u64, Source)| SourceChange {
            address: address.into(),
            source: source as u8,
        };
        let sources: Vec<_> = self.sources.iter().map(change).collect();
        let chunks = self.chunks().map(Chunks::to_bytes).unwrap_or_default();
        let sections = [
            self.table.as_bytes(),
            self.origin.parts.as_bytes(),
            sources.as_bytes(),
            self.build_id().unwrap_or_default(),
            &chunks,
        ];
        let mut summary = self.summary;
        let header = ArtifactHeader {
            compiler: self.compiler.into(),
            key: self.origin.key.0.into(),
            digest: self.origin.digest,
            debug_digest: self.origin.debug_digest,
            summary: figures(&mut summary).map(|figure| U64::new(*figure)),
            lengths: sections.map(|section| U64::new(section.len() as u64)),
        };
        let mut file = [&[0; size_of::<Preamble>()], header.as_bytes()].concat();
        for section in sections {
            file.extend(section);
        }
        file.extend(self.summary.is_cut_short.then_some(CUT_SHORT));
        let (front, rest) = file.split_at_mut(size_of::<Preamble>());
        let preamble = Preamble {
            magic: MAGIC,
            format: FORMAT.into(),
            checksum: crc32fast::hash(rest).into(),
        };
        front.copy_from_slice(preamble.as_bytes());
        file
    }

    /// Reads what [`Artifact::to_bytes`] wrote, in this release or any earlier one.
    pub fn from_bytes(file: &[u8]) -> Result<Self, Error> {
        let (preamble, header, mut rest) = split(file)?;
        let total = header.lengths.iter().fold(0, |sum, len| len.get().saturating_add(sum));
        if total > rest.len() as u64 {
            return Err(Error::Truncated("contents"));
        }
        if crc32fast::hash(&file[size_of::<Preamble>()..]) != preamble.checksum.get() {
            return Err(Error::Corrupt("artifact: its checksum is wrong"));
        }
        let [table, parts, sources, build_id, chunks] =
            header.lengths.map(|len| rest.split_off(..len.get() as usize).unwrap_or_default());
        let change = |change: &SourceChange| {
            Some((change.address.get(), *Source::ALL.get(usize::from(change.source))?))
        };
        let sources = <[SourceChange]>::ref_from_bytes(sources).map_err(|_| CORRUPT)?;
        let sources: Option<Vec<_>> = sources.iter().map(change).collect();
        let is_cut_short = rest.first().is_some_and(|flags| flags & CUT_SHORT != 0);
        let mut summary = Summary { is_cut_short, ..Summary::default() };
        for (figure, stored) in figures(&mut summary).into_iter().zip(header.summary) {
            *figure = stored.get();
        }

        Ok(Self {
            table: Table::from_bytes(table)?,
            sources: sources.filter(|all| all.is_sorted()).ok_or(CORRUPT)?,
            summary,
            compiler: header.compiler.get(),
            build_id: (!build_id.is_empty()).then(|| build_id.to_vec()),
            chunks: (!chunks.is_empty()).then(|| Chunks::from_bytes(chunks)).transpose()?,
            origin: Origin {
                key: ArtifactKey(header.key.get()),
                parts: <[ByteRange]>::ref_from_bytes(parts).map_err(|_| CORRUPT)?.to_vec(),
                digest: header.digest,
                debug_digest: header.debug_digest,
            },
        })
    }

    /// Reads the key of an artifact's binary from the start of the artifact's file.
    #[doc(hidden)]
    pub fn peek_key(start: &[u8]) -> Result<ArtifactKey, Error> {
        Ok(ArtifactKey(split(start)?.1.key.get()))
    }
}

fn figures(summary: &mut Summary) -> [&mut u64; 6] {
    [
        &mut summary.fdes,
        &mut summary.rows,
        &mut summary.rules,
        &mut summary.unsupported_rows,
        &mut summary.bad_entries,
        &mut summary.eh_frame_bytes,
    ]
}

fn split(file: &[u8]) -> Result<(&Preamble, &ArtifactHeader, &[u8]), Error> {
    if !file.starts_with(&MAGIC) {
        return Err(Error::NotArtifact);
    }
    let (preamble, rest) =
        Preamble::ref_from_prefix(file).map_err(|_| Error::Truncated("header"))?;
    match preamble.format.get() {
        FORMAT => {}
        0 => return Err(CORRUPT),
        newer => return Err(Error::NewerArtifact(newer)),
    }
    let (header, rest) =
        ArtifactHeader::ref_from_prefix(rest).map_err(|_| Error::Truncated("header"))?;
    Ok((preamble, header, rest))
}
