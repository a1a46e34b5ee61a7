//! Compressed sections, which are decompressed from their start up to the last byte asked for.

use std::io::{self, BufRead, Read};

use flate2::bufread::ZlibDecoder;
use object::elf;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::limits::{MAX_READ_BYTES, max_expanded_size};
use crate::records::{RecordFormat, by_class, widen};
use crate::{Error, Input, LazyBytes};

const INPUT_STEP: u64 = 32 << 10;
const OUTPUT_STEP: usize = 64 << 10;

/// Opens a section with the flag `SHF_COMPRESSED`, which starts with a compression header.
pub(crate) fn open_compressed<I: Input + Clone>(
    stored: LazyBytes<I>,
    format: RecordFormat,
) -> Result<LazyBytes<I>, Error> {
    by_class!(format, Header = CompressionHeader32 | CompressionHeader64, {
        let header_size = size_of::<Header>() as u64;
        let bytes = stored.read(0, header_size)?;
        let (header, _) = object::from_bytes::<Header>(&bytes).map_err(|()| Error::OutOfBounds)?;
        let (kind, size) = (header.ch_type.get(format.endian), header.ch_size.get(format.endian));
        open(&stored, header_size, kind, widen(size))
    })
}

/// Opens a section in the older format `.zdebug_*`: "ZLIB", a big-endian size, and a zlib stream.
pub(crate) fn open_zdebug<I: Input + Clone>(stored: LazyBytes<I>) -> Result<LazyBytes<I>, Error> {
    const HEADER_SIZE: u64 = 12;
    let header = stored.read(0, HEADER_SIZE)?;
    let size = header.strip_prefix(b"ZLIB").and_then(<[u8]>::first_chunk);
    let size = u64::from_be_bytes(*size.ok_or_else(|| Error::corrupt("unknown compression"))?);
    open(&stored, HEADER_SIZE, elf::ELFCOMPRESS_ZLIB, size)
}

fn open<I: Input + Clone>(
    stored: &LazyBytes<I>,
    header_size: u64,
    kind: elf::CompressionType,
    size: u64,
) -> Result<LazyBytes<I>, Error> {
    let unread = stored.slice(header_size, stored.len() - header_size)?;
    let limit = max_expanded_size(unread.len());
    let stream = CompressedStream { unread, buffer: io::Cursor::default() };
    let decoder = match kind {
        elf::ELFCOMPRESS_ZLIB => Codec::Zlib(ZlibDecoder::new(stream)),
        elf::ELFCOMPRESS_ZSTD => Codec::Zstd(stream, Box::new(FrameDecoder::new())),
        _ => return Err(Error::corrupt(format!("unknown compression {kind:?}"))),
    };
    if size > limit {
        return Err(Error::ExpandsTooMuch { limit });
    }
    Ok(LazyBytes::compressed(Decompressor { decoder, output: Vec::new() }, size))
}

/// The state of one section's decompression, with all of its output so far.
pub(crate) struct Decompressor<I> {
    decoder: Codec<I>,
    output: Vec<u8>,
}

enum Codec<I> {
    Zlib(ZlibDecoder<CompressedStream<I>>),
    Zstd(CompressedStream<I>, Box<FrameDecoder>),
    /// The stream has ended or failed. A decoder is not used again after an error.
    Stopped,
}

impl<I: Input + Clone> Decompressor<I> {
    pub fn held_bytes(&self) -> usize {
        self.output.len()
    }

    /// Returns the first `length` bytes. The buffer grows with what really decompresses, and not
    /// with the size that the header claims.
    pub fn prefix(&mut self, length: u64) -> Result<&[u8], Error> {
        if length > MAX_READ_BYTES {
            return Err(Error::TooLarge);
        }
        while (self.output.len() as u64) < length {
            let filled = self.output.len();
            self.output.try_reserve(OUTPUT_STEP).map_err(io::Error::from)?;
            self.output.resize(filled + OUTPUT_STEP, 0);
            let result = self.decoder.read(&mut self.output[filled..]);
            self.output.truncate(filled + result.as_ref().unwrap_or(&0));
            if !matches!(result, Ok(1..)) {
                self.decoder = Codec::Stopped;
                return Err(result.map_or_else(Error::corrupt, |_| Error::OutOfBounds));
            }
        }
        Ok(&self.output[..length as usize])
    }

    /// Takes the first `length` bytes, after which nothing more can be read.
    pub fn finish(&mut self, length: u64) -> Result<Vec<u8>, Error> {
        self.prefix(length)?;
        // zlib's checksum follows the data, so the decoder may not have reached it yet.
        if let Codec::Zlib(mut decoder) = std::mem::replace(&mut self.decoder, Codec::Stopped)
            && let Err(error) = decoder.read(&mut [0])
            && error.kind() != io::ErrorKind::UnexpectedEof
        {
            return Err(Error::corrupt(error));
        }
        let mut output = std::mem::take(&mut self.output);
        output.truncate(length as usize);
        output.shrink_to_fit();
        Ok(output)
    }
}

impl<I: Input + Clone> Read for Codec<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Zlib(decoder) => decoder.read(buffer),
            Self::Zstd(stream, frame) => {
                decode_zstd_block(stream, frame).map_err(io::Error::other)?;
                frame.read(buffer)
            }
            Self::Stopped => Ok(0),
        }
    }
}

/// Decodes until `frame` has some output. Linkers compress in parallel, so a section may be
/// several Zstandard frames in a row.
fn decode_zstd_block<I: Input + Clone>(
    stream: &mut CompressedStream<I>,
    frame: &mut FrameDecoder,
) -> Result<(), Error> {
    while frame.can_collect() == 0 {
        if frame.is_finished() {
            match frame.reset(&mut *stream) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut stream.take(length.into()), &mut io::sink())?;
                    continue;
                }
                started => started.map_err(Error::corrupt)?,
            }
        }
        let decoded = frame.decode_blocks(&mut *stream, BlockDecodingStrategy::UptoBlocks(1));
        decoded.map_err(Error::corrupt)?;
    }
    Ok(())
}

/// Reads a section's stored bytes from front to back.
struct CompressedStream<I> {
    unread: LazyBytes<I>,
    buffer: io::Cursor<Vec<u8>>,
}

impl<I: Input + Clone> BufRead for CompressedStream<I> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.fill_buf()?.is_empty() && !self.unread.is_empty() {
            let step = self.unread.len().min(INPUT_STEP);
            self.buffer = io::Cursor::new(self.unread.read(0, step)?.into_owned());
            self.unread = self.unread.slice(step, self.unread.len() - step)?;
        }
        self.buffer.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.buffer.consume(amount);
    }
}

impl<I: Input + Clone> Read for CompressedStream<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.buffer.read(buffer)
    }
}
