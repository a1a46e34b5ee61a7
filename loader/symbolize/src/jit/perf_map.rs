//! `/tmp/perf-PID.map`: lines of `START SIZE NAME`, in hex.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use ehbpf_elf::limits::MAX_NAME_BYTES;

use crate::error::{Error, malformed};
use crate::intervals::{AddressInterval, IntervalMap};
use crate::limits;

const MAX_LINE_BYTES: u64 = MAX_NAME_BYTES as u64;

/// The functions that a runtime listed in its perf map. Where they overlap, the later one wins.
pub struct PerfMap {
    names: String,
    /// Maps an address to the start and the end of its name in `names`.
    functions: IntervalMap<(u32, u32)>,
}

impl PerfMap {
    /// Reads what the file holds now, skipping lines that don't parse. It must be a regular file.
    /// `path` appears in messages.
    pub fn from_file(file: File, path: impl AsRef<Path>) -> Result<Self, Error> {
        super::snapshot(file)
            .and_then(|source| Self::parse(BufReader::with_capacity(64 << 10, source.reader(0))))
            .map_err(|error| Error::io(path.as_ref(), error))
    }

    fn parse(mut input: impl BufRead) -> io::Result<Self> {
        let (mut names, mut functions, mut line) = (String::new(), Vec::new(), Vec::new());
        let mut has_text = false;
        while input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            if line.len() as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n") {
                input.skip_until(b'\n')?;
            }
            let text = String::from_utf8_lossy(&line);
            let text = text.trim_start_matches('\u{feff}').trim_ascii();
            has_text |= !text.is_empty() && line.ends_with(b"\n");
            if let Some((start, size, name)) = parse_line(text) {
                let value = (names.len() as u32, (names.len() + name.len()) as u32);
                let end = start.saturating_add(size);
                functions.push(AddressInterval { start, end, value });
                names.push_str(name);
            }
            limits::check_held(names.len() + size_of_val(functions.as_slice()))?;
            line.clear();
        }
        if has_text && functions.is_empty() {
            return Err(malformed("not a perf map: no line is `START SIZE NAME`"));
        }
        let functions = IntervalMap::from_layers(&functions);
        Ok(Self { names, functions })
    }

    /// The name of the function at a run-time address.
    pub fn lookup(&self, address: u64) -> Option<&str> {
        let (start, end) = self.functions.get(address)?;
        Some(&self.names[start as usize..end as usize])
    }
}

fn parse_line(line: &str) -> Option<(u64, u64, &str)> {
    fn number(text: &str) -> Option<(u64, &str)> {
        let (word, rest) = text.split_once([' ', '\t'])?;
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
        let value = u64::from_str_radix(digits.unwrap_or(word), 16).ok()?;
        Some((value, rest.trim_ascii_start()))
    }
    let (start, rest) = number(line)?;
    let (size, name) = number(rest)?;
    Some((start, size, name))
}

#[cfg(test)]
mod tests {
    use super::PerfMap;

    #[test]
    fn later_entries_win_and_bad_lines_cost_only_themselves() {
        let text = b"1000 100 old one\r\n\nnonsense\n0x1040  0X10\tnew \xff\n2000 10 last\n3000 1";
        let map = PerfMap::parse(&text[..]).unwrap();
        assert_eq!(map.lookup(0x103f), Some("old one"));
        assert_eq!(map.lookup(0x1040), Some("new \u{fffd}"));
        assert_eq!(map.lookup(0x1050), Some("old one"));
        assert_eq!(map.lookup(0x1100), None);
        assert_eq!(map.lookup(0x2000), Some("last"));
        assert_eq!(map.lookup(0x3000), None);
    }

    #[test]
    fn another_format_is_refused() {
        assert!(PerfMap::parse(&b"{\"json\": true}\n"[..]).is_err());
        assert!(PerfMap::parse(&b""[..]).is_ok());
    }
}
