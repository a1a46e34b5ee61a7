//! What we keep of a Java method, which dies with its class.

use crate::stream::Stream;
use crate::{Layout, Memory};

/// A longer name is cut, and ends in an ellipsis.
const MAX_SYMBOL_BYTES: u64 = 1024;
/// A longer table of lines is cut.
const MAX_TABLE_BYTES: u64 = 256 << 10;
/// The flag of a `ConstMethod` whose table of lines follows its bytecode.
const HAS_LINES: u64 = 1;
/// In that table, this byte brings two numbers. Any other but 0 holds both.
const LONG_ENTRY: u8 = 0xff;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Method {
    /// `package.Class.method`, or the name of a stub.
    pub name: String,
    /// The source file, with its package's directories.
    pub file: Option<String>,
    pub(crate) bytecode: u64,
    pub(crate) bytecode_bytes: u64,
    /// The index of the first bytecode of each line, and that line.
    lines: Vec<(u16, u16)>,
}

impl Method {
    /// Returns a method that is only a name.
    pub fn stub(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    pub(crate) fn read(layout: &Layout, memory: &Memory, address: u64) -> Option<Self> {
        let fields = &layout.method;
        let constant = memory.field(address, fields.const_method)?;
        let header = memory.bytes(constant, fields.const_method_bytes.into())?;
        let pool = fields.constants.of(&header);
        let pooled = |index: u64| {
            let entry = u64::from(fields.pool_bytes) + 8 * (index & 0xffff);
            symbol(layout, memory, memory.word(pool.wrapping_add(entry))?)
        };
        let class = memory.field(memory.field(pool, fields.holder)?, fields.class_name)?;
        let class = symbol(layout, memory, class)?;
        let file =
            Some(memory.field(pool, fields.file_index)?).filter(|&it| it != 0).and_then(pooled);
        let package = class.rfind('/').map_or("", |last| &class[..=last]);

        let bytecode = constant.wrapping_add(fields.const_method_bytes.into());
        let bytecode_bytes = fields.code_bytes.of(&header) & 0xffff;
        let mut lines = Vec::new();
        if fields.flags.of(&header) & HAS_LINES != 0 {
            let rest = (fields.total_words.of(&header).saturating_mul(8))
                .checked_sub(u64::from(fields.const_method_bytes) + bytecode_bytes)?;
            let table =
                memory.bytes(bytecode.wrapping_add(bytecode_bytes), rest.min(MAX_TABLE_BYTES))?;
            lines = decode_lines(Stream::new(&table, layout.version)).unwrap_or_default();
        }
        Some(Self {
            name: format!(
                "{}.{}",
                stable_class_name(&class),
                pooled(fields.name_index.of(&header))?
            ),
            file: file.map(|file| format!("{package}{file}")),
            bytecode,
            bytecode_bytes,
            lines,
        })
    }

    /// Returns the line of the bytecode with this index, or 0 if it isn't known.
    pub(crate) fn line(&self, index: u64) -> u32 {
        let earlier =
            self.lines.iter().filter(|it| u64::from(it.0) <= index && index < self.bytecode_bytes);
        earlier.max_by_key(|it| it.0).map_or(0, |it| it.1.into())
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        size_of::<Self>() + 2 * self.name.len() + size_of_val(&self.lines[..])
    }
}

/// Returns `None` if the table has no end.
fn decode_lines(mut table: Stream<'_>) -> Option<Vec<(u16, u16)>> {
    let (mut lines, mut index, mut line) = (Vec::new(), 0_u16, 0_u16);
    loop {
        let (indexes, more_lines) = match table.byte()? {
            0 => return Some(lines),
            LONG_ENTRY => (table.signed()?, table.signed()?),
            both => ((both >> 3).into(), (both & 7).into()),
        };
        (index, line) = (index.wrapping_add(indexes as u16), line.wrapping_add(more_lines as u16));
        lines.push((index, line));
    }
}

fn symbol(layout: &Layout, memory: &Memory, address: u64) -> Option<String> {
    let length = memory.field(address, layout.method.symbol_length).filter(|&it| it != 0)?;
    let body = address.wrapping_add(layout.method.symbol_body.offset.into());
    let bytes = memory.bytes(body, length.min(MAX_SYMBOL_BYTES))?;
    if length > MAX_SYMBOL_BYTES {
        return Some(format!("{}…", String::from_utf8_lossy(&bytes)));
    }
    Some(cesu8::from_java_cesu8(&bytes).ok()?.into())
}

/// Returns a class's name with dots. A hidden class loses its address, and a lambda's also its number,
/// since those differ from run to run.
fn stable_class_name(internal: &str) -> String {
    let Some((name, _)) = internal.rsplit_once("+0x") else { return internal.replace('/', ".") };
    let unnumbered = name.trim_end_matches(|it: char| it.is_ascii_digit()).strip_suffix('$');
    unnumbered.filter(|it| it.ends_with("$$Lambda")).unwrap_or(name).replace('/', ".")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_class_has_the_same_name_in_each_run() {
        for (internal, name) in [
            ("a/b/Main$1", "a.b.Main$1"),
            ("a/Main$$Lambda$14+0x0000000800c03000", "a.Main$$Lambda"),
            ("a/Main$$Lambda+0x00007f0010000a00", "a.Main$$Lambda"),
            (
                "java/lang/invoke/LambdaForm$DMH+0x0000000800c00400",
                "java.lang.invoke.LambdaForm$DMH",
            ),
        ] {
            assert_eq!(stable_class_name(internal), name);
        }
    }

    #[test]
    fn lines_may_go_backward_and_must_end() {
        let table = [LONG_ENTRY, 0, 200, 1, 4 << 3 | 2, LONG_ENTRY, 10, 3, 0];
        assert_eq!(decode_lines(Stream::new(&table, 17)), Some(vec![(0, 132), (4, 134), (9, 132)]));
        assert_eq!(decode_lines(Stream::new(&table[..8], 17)), None);
        assert_eq!(decode_lines(Stream::new(&[LONG_ENTRY, 1, 15, 0], 21)), Some(vec![(0, 7)]));
    }
}
