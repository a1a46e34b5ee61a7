//! Where a file's functions start and end, by Go's table, the FDEs and the symbols.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Error;
use crate::cfi::exceptions;
use crate::elf::Image;

/// A function's language, as far as it affects the calling convention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Language {
    /// Anything that keeps to the platform's calling convention.
    #[default]
    C,
    /// The function runs on a goroutine's stack, which may move.
    Go,
    /// The function's arguments and results are most often on the stack.
    GoAssembly,
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    pub language: Language,
    /// The address of the function's exception table.
    pub lsda: Option<u64>,
}

impl Extent {
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }
}

#[derive(Default)]
pub struct Extents {
    /// The functions, keyed by start address. They don't overlap.
    functions: BTreeMap<u64, Extent>,
    /// The symbols' addresses, sorted.
    symbols: Vec<u64>,
    /// The address of `runtime.deferreturn`. A Go function that recovers from a panic resumes at
    /// its call to this.
    pub go_defer_return: Option<u64>,
    pub has_handlers: bool,
}

impl Extents {
    pub fn read(image: &Image, symbols: &[Range<u64>]) -> Result<Self, Error> {
        let mut extents = Self::default();
        extents.add_go(image);
        for (code, lsda) in exceptions::functions(image)? {
            extents.has_handlers |= lsda.is_some();
            extents.add(code, Language::C, lsda);
        }
        for code in symbols {
            extents.add(code.clone(), Language::C, None);
            extents.symbols.push(code.start);
        }
        extents.symbols.sort_unstable();
        Ok(extents)
    }

    fn add_go(&mut self, image: &Image) {
        if !image.is_go() {
            return;
        }
        let Ok(bytes) = image.loaded_bytes() else { return };
        let Ok(Some(table)) = ehbpf_gopclntab::PcLineTable::parse(&bytes) else { return };
        // C functions that Go's internal linker included are listed too, but have no stack heights.
        for function in table.functions().filter(|f| f.stack_heights().next().is_some()) {
            let language = if function.is_assembly() { Language::GoAssembly } else { Language::Go };
            self.add(function.start()..function.end(), language, None);
            if function.name() == b"runtime.deferreturn" {
                self.go_defer_return.get_or_insert(function.start());
            }
        }
    }

    /// Adds a function, unless it overlaps one that was added earlier.
    fn add(&mut self, Range { start, end }: Range<u64>, language: Language, lsda: Option<u64>) {
        let last = self.functions.range(..end).next_back();
        if start < end && last.is_none_or(|(_, last)| last.end <= start) {
            self.functions.insert(start, Extent { start, end, language, lsda });
        }
    }

    pub fn around(&self, address: u64) -> Option<Extent> {
        let (_, &extent) = self.functions.range(..=address).next_back()?;
        extent.contains(address).then_some(extent)
    }

    pub fn is_start(&self, address: u64) -> bool {
        self.functions.contains_key(&address) || self.symbols.binary_search(&address).is_ok()
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.functions.keys().chain(&self.symbols).copied()
    }
}
