//! A unit's abbreviations, which say how each of its entries is laid out.

use std::io;

use gimli::{Abbreviations, DebugAbbrev, DebugAbbrevOffset, Reader};

use super::Slice;
use crate::error::malformed;
use crate::limits::ReadBudget;

/// The most attributes in one abbreviation. An attribute can take no bytes, so without a limit an
/// entry of one byte could take any amount of time to read.
const MAX_ATTRIBUTES: usize = 256;
/// The most bytes of memory that each byte of a table takes once it is parsed. The shortest
/// abbreviation has 5 bytes, and takes over 100.
const EXPANSION: usize = 24;

/// Parses the table at `offset`, and returns it with an upper bound on its size in memory. Every
/// unit may refer to the same table, so its length is charged to `budget`.
pub(super) fn parse(
    section: Slice,
    offset: usize,
    budget: &mut ReadBudget,
) -> io::Result<(Abbreviations, usize)> {
    let mut rest = section;
    rest.skip(offset).map_err(malformed)?;
    // Even skipping a table takes time, so don't look further than the budget allows.
    rest.truncate(rest.len().min(budget.left())).map_err(malformed)?;
    let (before, most) = (rest.len(), most_attributes(&mut rest));
    let length = before - rest.len();
    budget.spend(length)?;
    if most.map_err(malformed)? > MAX_ATTRIBUTES {
        return Err(malformed(format!("an entry has more than {MAX_ATTRIBUTES} attributes")));
    }
    let table = DebugAbbrev::from(section).abbreviations(DebugAbbrevOffset(offset));
    Ok((table.map_err(malformed)?, length * EXPANSION))
}

/// Skips a table, and returns the most attributes that one of its abbreviations has. gimli reports
/// neither that nor the table's length.
fn most_attributes(table: &mut Slice) -> gimli::Result<usize> {
    let mut most = 0;
    while !table.is_empty() && table.read_uleb128()? != 0 {
        // Skip the tag, and the flag that says whether the entry has children.
        table.skip_leb128()?;
        table.skip(1)?;
        for count in 1.. {
            match (table.read_uleb128()?, table.read_uleb128_u16().map(gimli::DwForm)?) {
                (0, _) => break,
                (_, gimli::DW_FORM_implicit_const) => table.skip_leb128()?,
                _ => {}
            }
            most = most.max(count);
        }
    }
    Ok(most)
}
