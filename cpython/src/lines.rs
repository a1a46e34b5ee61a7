//! Finds an instruction's line in a code object's line table.

/// Returns the line of the instruction with this index, in Python 3.`minor`. The index is -1 in a frame
/// that has yet to start. Returns `None` if the instruction has no line, or the table ends before it.
pub fn line_at(minor: u8, table: &[u8], first_line: i32, instruction: i32) -> Option<u32> {
    let first_line = i64::from(first_line);
    let line = match (u64::try_from(instruction), minor) {
        (Err(_), _) => first_line,
        (Ok(index), ..=9) => in_lnotab(table, first_line, 2 * index),
        (Ok(index), 10) => in_ranges(table, first_line, 2 * index)?,
        (Ok(index), _) => in_locations(table, first_line, index)?,
    };
    line.try_into().ok()
}

/// Each pair of bytes moves to the next place at which the line changes.
fn in_lnotab(table: &[u8], mut line: i64, offset: u64) -> i64 {
    let mut start = 0;
    for &[bytes, change] in table.as_chunks().0 {
        start += u64::from(bytes);
        if start > offset {
            break;
        }
        line += i64::from(change as i8);
    }
    line
}

/// Each pair of bytes is the length of a range and the change of its line.
fn in_ranges(table: &[u8], mut line: i64, offset: u64) -> Option<i64> {
    let mut end = 0;
    for &[bytes, change] in table.as_chunks().0 {
        let has_line = change as i8 != i8::MIN;
        line += if has_line { i64::from(change as i8) } else { 0 };
        end += u64::from(bytes);
        if end > offset {
            return has_line.then_some(line);
        }
    }
    None
}

/// Each entry starts with the only one of its bytes that has the top bit, which gives its kind and its
/// number of instructions. The rest is columns, but for a first varint in two kinds.
fn in_locations(table: &[u8], mut line: i64, index: u64) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let kind = entry[0] >> 3 & 15;
        line += match kind {
            10..=12 => i64::from(kind - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        end += u64::from(entry[0] & 7) + 1;
        if end > index {
            return (kind != NO_LOCATION).then_some(line);
        }
    }
    None
}

/// A varint has six bits in each byte, the lowest first. Bit 0 of its value is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    const MAX_BYTES: usize = 6;
    let last = bytes.iter().take(MAX_BYTES).position(|byte| byte & 0x40 == 0)?;
    let value =
        bytes[..=last].iter().rev().fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) })
}
