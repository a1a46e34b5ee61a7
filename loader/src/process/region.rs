//! A mapping as the kernel describes it, in a perf record or in `/proc`.

use std::ops::Range;

use ehbpf_elf::FileOffset;

use super::RuntimeAddress;
use crate::binary::FileId;

#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub addresses: Range<RuntimeAddress>,
    /// Where the mapping starts in its file.
    pub offset: FileOffset,
    pub file: Option<FileId>,
    /// Tells the file from others that have had its inode number. Only perf's records have it.
    pub inode_generation: Option<u64>,
    /// The path may contain any bytes, and may no longer lead to the file.
    pub path: Vec<u8>,
}

impl Region {
    pub fn length(&self) -> u64 {
        self.addresses.end.0 - self.addresses.start.0
    }

    pub fn is_vdso(&self) -> bool {
        self.file.is_none() && self.path == b"[vdso]"
    }
}

/// Returns the executable mappings in the text of `/proc/PID/maps`.
pub fn parse_maps(text: &[u8]) -> impl Iterator<Item = Region> {
    text.split(|&byte| byte == b'\n').filter_map(|line| parse_line(line, true))
}

/// Returns all the mappings in that text, executable or not.
pub fn parse_all_maps(text: &[u8]) -> impl Iterator<Item = Region> {
    text.split(|&byte| byte == b'\n').filter_map(|line| parse_line(line, false))
}

fn parse_line(line: &[u8], wants_only_code: bool) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || std::str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    if field()?.as_bytes().get(2) != Some(&b'x') && wants_only_code {
        return None;
    }
    let offset = FileOffset(hex(field()?)?);
    let (major, minor) = field()?.split_once(':')?;
    let file = FileId::new(hex(major)? as u32, hex(minor)? as u32, field()?.parse().ok()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start().to_vec();
    let addresses = RuntimeAddress(hex(start)?)..RuntimeAddress(hex(end)?);
    (!addresses.is_empty()).then_some(Region {
        addresses,
        offset,
        file,
        inode_generation: None,
        path,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_executable_lines_with_any_path() {
        let text = b"00400000-00401000 r--p 00000000 fe:01 12   /bin/a\n\
            00401000-00403000 r-xp 00001000 103:0a 12        /two  spaces/\xff (deleted)\n\
            7f00-8000 rwxp 00000000 00:00 0 \n\
            9000-8000 r-xp 00000000 00:00 0 \n\
            nonsense\n";
        let file = FileId::new(0x103, 10, 12);
        let path = b"/two  spaces/\xff (deleted)".to_vec();
        assert_eq!(
            parse_maps(text).collect::<Vec<_>>(),
            [
                Region {
                    addresses: RuntimeAddress(0x401000)..RuntimeAddress(0x403000),
                    offset: FileOffset(0x1000),
                    file,
                    inode_generation: None,
                    path
                },
                Region {
                    addresses: RuntimeAddress(0x7f00)..RuntimeAddress(0x8000),
                    offset: FileOffset(0),
                    file: None,
                    inode_generation: None,
                    path: Vec::new()
                },
            ]
        );
    }
}
