//! Parses addresses in the forms that people paste.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, UTF_8};

const MAX_LINE_BYTES: u64 = 1 << 20;
const QUOTED_CHARACTERS: usize = 40;

/// Returns the addresses on one line, or a message that quotes the first word that is not an
/// address.
pub fn parse(line: &str) -> Result<Vec<u64>, String> {
    let is_separator = |c: char| c.is_whitespace() || ",;\u{feff}\u{200b}\u{1a}".contains(c);
    let before_comment = line.split('#').next().unwrap_or_default();
    if line.trim_start().starts_with('#') && line.trim_start()[1..].starts_with(char::is_numeric) {
        // This is a frame of a debugger's backtrace, such as `#0 0x1b`, and must not be skipped as
        // a comment.
        return Err(complaint(line.trim()));
    }
    let words = before_comment.split(is_separator).filter(|word| !word.is_empty());
    words.map(|word| address(word).ok_or_else(|| complaint(word))).collect()
}

fn address(word: &str) -> Option<u64> {
    let bare = word.trim_matches(['"', '\'', '[', ']', '<', '>', '(', ')']).trim_end_matches(':');
    let digits = bare.strip_prefix("0x").or(bare.strip_prefix("0X")).unwrap_or(bare);
    let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u64::from_str_radix(digits, 16).ok().filter(|_| is_hex)
}

fn complaint(word: &str) -> String {
    let mut shown: String = word.chars().take(QUOTED_CHARACTERS).collect();
    if shown.len() < word.len() {
        shown.push_str("...");
    }
    format!("'{shown}' is not an address: expected up to 16 hex digits, with or without 0x")
}

pub struct AddressLines<R> {
    input: BufReader<R>,
    decoder: Decoder,
    number: u64,
}

impl<R: Read> AddressLines<R> {
    pub fn new(input: BufReader<R>) -> Self {
        Self { input, decoder: UTF_8.new_decoder(), number: 0 }
    }

    pub fn would_wait(&self) -> bool {
        !self.input.buffer().contains(&b'\n')
    }

    /// Returns the addresses on the next line, or an error message with the line's number.
    pub fn next(&mut self) -> io::Result<Option<Result<Vec<u64>, String>>> {
        let mut line = Vec::new();
        let size = self.input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        self.number += 1;
        let number = self.number;
        if size as u64 == MAX_LINE_BYTES {
            return Err(io::Error::other(format!(
                "line {number} is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            )));
        }
        let room = self.decoder.max_utf8_buffer_length(size).unwrap_or(size);
        let mut text = String::with_capacity(room);
        // `text` has room for the whole line, so no input is left over.
        let _ = self.decoder.decode_to_string(&line, &mut text, false);
        let addresses = parse(&text);
        Ok((size > 0).then(|| addresses.map_err(|message| format!("line {number}: {message}"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_utf16_of_either_order() {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let text = "\u{feff}1a # one\r\n#0 0x1b\r\n1c\r\n".encode_utf16().flat_map(unit);
            let bytes = Vec::from_iter(text);
            let mut lines = AddressLines::new(BufReader::new(&bytes[..]));
            let read = Vec::from_iter(std::iter::from_fn(|| lines.next().unwrap()));
            assert_eq!([&read[0], &read[2]], [&Ok(vec![0x1a]), &Ok(vec![0x1c])]);
            assert!(read[1].as_ref().unwrap_err().starts_with("line 2: '#0 0x1b'"), "{read:?}");
        }
    }

    #[test]
    fn takes_what_people_paste_and_numbers_the_rest() {
        let text = "\u{feff}0x1A\r\n\r\n  1b, 0X1c # two\n[<ffffffff81000000>]\nmain\n+5\n10000000000000000\n#0 0x1d\n1e:";
        let mut lines = AddressLines::new(BufReader::new(text.as_bytes()));
        let (mut addresses, mut messages) = (Vec::new(), Vec::new());
        while let Some(line) = lines.next().unwrap() {
            match line {
                Ok(more) => addresses.extend(more),
                Err(message) => messages.push(message[..12].to_owned()),
            }
        }
        assert_eq!(addresses, [0x1a, 0x1b, 0x1c, 0xffffffff81000000, 0x1e]);
        assert_eq!(messages, ["line 5: 'mai", "line 6: '+5'", "line 7: '100", "line 8: '#0 "]);
    }
}
