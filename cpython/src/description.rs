//! Recognizes CPython by a binary's contents, and describes the build.

use std::fmt;
use std::ops::Range;

use ehbpf_elf::{Elf, ElfAddress, ElfSymbol, Input, RecordFormat, abi};

use crate::debug_offsets::{DebugOffsets, TABLE_BYTES};
use crate::{Layout, MINOR_VERSIONS};

type File<'a> = Elf<&'a dyn Input>;

/// Every version of CPython has this function, and no other implementation does.
const ANY_VERSION: &str = "PyEval_EvalFrameEx";
const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
const RUNTIME: &str = "_PyRuntime";
const MAIN: &str = "Py_BytesMain";
/// From 3.10, `_PyRuntime` has this section to itself.
const RUNTIME_SECTION: &str = ".PyRuntime";
/// The release level of a release candidate. Before that, layouts may still change.
const RELEASE_CANDIDATE: u32 = 0xc;
/// A program that is only a call of [`MAIN`] is smaller than this.
const MAX_LAUNCHER_BYTES: u64 = 1 << 20;

/// What a binary is to Python's frames.
#[derive(Clone, Debug)]
pub enum Recognized {
    Interpreter(Box<Description>),
    /// CPython, of a version or a build whose layout we can't confirm. The text says why.
    Unconfirmed(String),
    /// The greenlet extension, which gives each greenlet a part of its thread's C stack.
    Greenlet,
}

/// One build of the interpreter. Its addresses are ELF addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Description {
    pub layout: Layout,
    pub is_free_threaded: bool,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// All of the binary's code.
    pub text: Range<u64>,
    /// The evaluator, without any cold part. It is empty if no symbol gives it.
    pub evaluator: Range<u64>,
    /// The function that a launcher calls, if it is exported.
    pub main: Option<u64>,
}

/// Returns what a binary is, or `None` if it has no part in Python's frames. For such a binary that
/// takes only a few small reads.
pub fn recognize(input: &dyn Input) -> Option<Recognized> {
    let elf = Elf::parse(input).ok().filter(|it| it.format() == RecordFormat::LITTLE_ENDIAN_64)?;
    let is_exported = export(&elf, ANY_VERSION).is_some();
    if !is_exported && elf.section(RUNTIME_SECTION).is_none() {
        return export(&elf, "PyInit__greenlet").map(|_| Recognized::Greenlet);
    }
    // A program that embeds the interpreter may export none of it.
    let own = if is_exported { Vec::new() } else { python_symbols(&elf) };
    let symbol = |name: &str| {
        export(&elf, name).or_else(|| own.iter().find(|(own, _)| own == name).map(|it| it.1))
    };
    Some(match describe(&elf, symbol) {
        Ok(description) => Recognized::Interpreter(description.into()),
        Err(cause) => Recognized::Unconfirmed(cause),
    })
}

fn export(elf: &File<'_>, name: &str) -> Option<ElfSymbol> {
    elf.exported_symbol(name).ok()?
}

/// Returns the symbols in `.symtab` that may be CPython's.
fn python_symbols(elf: &File<'_>) -> Vec<(String, ElfSymbol)> {
    let mut found = Vec::new();
    let Ok(Some(mut table)) = elf.symtab() else { return found };
    let Ok(strings) = table.strings.clone().into_memory() else { return found };
    table.strings = strings;
    // What a damaged table has given so far still counts.
    let _ = table.for_each(|symbol| {
        let start = table.strings.read_up_to(symbol.name.into(), 3).unwrap_or_default();
        if symbol.section != abi::SHN_UNDEF && (start.starts_with(b"Py") || *start == *b"_Py") {
            found.extend(table.name(&symbol).map(|name| (name, symbol)));
        }
    });
    found
}

fn describe(
    elf: &File<'_>,
    symbol: impl Fn(&str) -> Option<ElfSymbol>,
) -> Result<Description, String> {
    let read = |address: u64, size| {
        let contents = elf.contents_from(ElfAddress(address)).ok()?;
        Some(contents.read(0, size).ok()?.into_owned())
    };
    let word = |address| Some(u64::from_le_bytes(*read(address, 8)?.first_chunk()?));
    let address_of = |name| symbol(name).map(|symbol| symbol.address);
    let too_old = || "it is older than Python 3.9".to_owned();
    let in_section = || elf.section(RUNTIME_SECTION).map(|section| section.addresses().start);
    let runtime = address_of(RUNTIME).or_else(in_section).ok_or_else(too_old)?;

    let table = read(runtime, TABLE_BYTES).unwrap_or_default();
    let table = DebugOffsets::new(&table);
    let stated = table.as_ref().and_then(DebugOffsets::version);
    let minor = match stated.or_else(|| Some(word(address_of("Py_Version")?)? as u32)) {
        Some(version) => minor_of(version)?,
        None if symbol("Py_NewRef").is_some() => 10,
        None if in_section().is_some() => {
            return Err("it has no symbol that gives its version".into());
        }
        None if symbol("PyFrame_GetCode").is_some() => 9,
        None => return Err(too_old()),
    };

    let layout = table.as_ref().map_or(Layout::of_version(minor), |table| table.layout(minor));
    // A build that has more fields in its objects, as with `Py_TRACE_REFS`, has other sizes.
    let is_confirmed = |layout: &Layout| {
        let size_of =
            |class| word(address_of(class)?.checked_add(layout.object.class_size.into())?);
        [("PyCode_Type", layout.code.size), ("PyUnicode_Type", layout.object.wide_data + 8)]
            .into_iter()
            .all(|(class, size)| size_of(class).map_or(table.is_some(), |it| it == size.into()))
    };
    let unusual = || format!("its structures are not those of a usual Python 3.{minor}");
    let evaluator =
        symbol(EVALUATOR).map_or(0..0, |it| it.address..it.address.saturating_add(it.size));
    if evaluator.is_empty() && minor < 11 {
        return Err("it has no symbol for its evaluator".into());
    }
    Ok(Description {
        layout: layout.filter(is_confirmed).ok_or_else(unusual)?,
        is_free_threaded: table.is_some_and(|table| table.is_free_threaded()),
        runtime,
        text: text(elf).ok_or_else(unusual)?,
        evaluator,
        main: address_of(MAIN),
    })
}

/// Returns the minor version in a `PY_VERSION_HEX`, if it is one that we know.
fn minor_of(version: u32) -> Result<u8, String> {
    let [major, minor, _, release] = version.to_be_bytes();
    if major != 3 || !MINOR_VERSIONS.contains(&minor) {
        let (oldest, newest) = MINOR_VERSIONS.into_inner();
        Err(format!("it is Python {major}.{minor}, and ehbpf knows 3.{oldest} to 3.{newest}"))
    } else if u32::from(release >> 4) < RELEASE_CANDIDATE {
        Err(format!("it is an alpha or a beta of Python 3.{minor}"))
    } else {
        Ok(minor)
    }
}

fn text(elf: &File<'_>) -> Option<Range<u64>> {
    let code = elf.loads().iter().filter(|segment| segment.executable);
    code.map(|it| it.addresses()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// If a program is only a launcher for libpython, returns how far from the start of its code the dynamic
/// loader puts the address of [`Description::main`].
pub fn launcher_slot(input: &dyn Input) -> Option<u64> {
    let elf = Elf::parse(input).ok().filter(|elf| elf.size() < MAX_LAUNCHER_BYTES)?;
    let (symbols, mut slot) = (elf.dynamic_symbols().ok()?, None);
    elf.dynamic_relocations(|relocation| {
        let name = symbols.get(relocation.symbol).and_then(|symbol| symbols.name(&symbol));
        slot = slot.or(name.is_ok_and(|name| name == MAIN).then_some(relocation.address));
    })
    .ok()?;
    Some(slot?.wrapping_sub(text(&elf)?.start))
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layout, is_free_threaded, runtime, text, evaluator, .. } = self;
        let build = if *is_free_threaded { ", free-threaded" } else { "" };
        writeln!(f, "CPython 3.{}{build}", layout.minor)?;
        writeln!(f, "runtime:   {runtime:#x}\ntext:      {text:#x?}\nevaluator: {evaluator:#x?}")?;
        writeln!(f, "{layout:#?}")
    }
}
