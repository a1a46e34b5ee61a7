//! Makes untrusted text safe to display, and formats numbers for people.

use std::fmt::Write;

/// Converts any bytes to one line that is safe to print on a terminal, by escaping whatever isn't
/// printable.
pub fn terminal_safe(bytes: impl AsRef<[u8]>) -> String {
    let mut safe = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_control(character) {
                safe.extend(character.escape_default());
            } else {
                safe.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(safe, "\\x{byte:02x}");
        }
    }
    safe
}

/// Returns the text with each control character replaced by a space.
pub fn printable(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { text.replace(is_control, " ") }
}

/// Returns whether the text is all printable ASCII, as nearly every name is. For speed, it does not
/// branch on each byte.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'))
}

/// Returns whether this is a control character. That includes those that break a line, reorder
/// their neighbours, or are forbidden in XML.
fn is_control(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}'
        )
}

/// Formats a number with thousands separators: `1,234,567`.
pub fn with_commas(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}

pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_codes_and_bad_bytes_become_visible() {
        let shown = terminal_safe(b"a\x1b[2J\n\xff\xc2\x9b gr\xc3\xb6\xc3\x9fe");
        assert_eq!(shown, r"a\u{1b}[2J\n\xff\u{9b} größe");
    }

    #[test]
    fn thousands_are_grouped() {
        assert_eq!(with_commas(999), "999");
        assert_eq!(with_commas(1_002_030), "1,002,030");
    }
}
