//! Writes `.BTF` and `.BTF.ext`, as the kernel's `Documentation/bpf/btf.rst` defines them.
//!
//! aya-obj can parse BTF, but it has no writer for `.BTF.ext`, so both sections are written here.

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::FuncInfo;
use super::elf::Loader;
use crate::{Function, Linkage, MapDef, Param};

/// The magic number, version 1 and no flags.
const PREAMBLE: u32 = 0x0001_eb9f;
pub(super) const MAPS_SECTION: &str = ".maps";
const PIN_BY_NAME: u32 = 1;

#[derive(Clone, Copy)]
enum BtfKind {
    Int = 1,
    Ptr = 2,
    Array = 3,
    Struct = 4,
    Func = 12,
    FuncProto = 13,
    Var = 14,
    Datasec = 15,
}

type TypeId = u32;
const VOID: TypeId = 0;

pub(super) struct BtfWriter {
    loader: Loader,
    types: Vec<u32>,
    ids: HashMap<Vec<u32>, TypeId>,
    strings: Vec<u8>,
    offsets: HashMap<String, u32>,
}

impl BtfWriter {
    pub fn new(loader: Loader) -> Self {
        let offsets = HashMap::from_iter([(String::new(), 0)]);
        Self { loader, types: Vec::new(), ids: HashMap::default(), strings: vec![0], offsets }
    }

    fn string(&mut self, text: &str) -> u32 {
        *self.offsets.entry(text.to_owned()).or_insert_with(|| {
            let offset = self.strings.len() as u32;
            self.strings.extend(text.bytes().chain([0]));
            offset
        })
    }

    fn add(
        &mut self,
        name: &str,
        kind: BtfKind,
        count: usize,
        size_or_type: u32,
        rest: &[u32],
    ) -> TypeId {
        let head = [self.string(name), (kind as u32) << 24 | count as u32, size_or_type];
        let next = self.ids.len() as u32 + 1;
        *self.ids.entry([&head, rest].concat()).or_insert_with_key(|words| {
            self.types.extend(words);
            next
        })
    }

    fn unsigned(&mut self, name: &str, bytes: u32) -> TypeId {
        self.add(name, BtfKind::Int, 0, bytes, &[8 * bytes])
    }

    fn word(&mut self) -> TypeId {
        self.unsigned("unsigned long", 8)
    }

    fn pointer(&mut self, target: TypeId) -> TypeId {
        self.add("", BtfKind::Ptr, 0, target, &[])
    }

    fn param(&mut self, param: Param) -> TypeId {
        let (name, size) = match param {
            Param::Int => return self.word(),
            // Describe it as `unsigned long *`, so that C can declare it.
            Param::Memory(8) => {
                let word = self.word();
                return self.pointer(word);
            }
            Param::Ptr => (None, 0),
            Param::Context(program_type) => (program_type.context_struct(), 0),
            Param::Memory(size) => (Some("memory"), size),
        };
        let target = name.map_or(VOID, |name| self.add(name, BtfKind::Struct, 0, size, &[]));
        self.pointer(target)
    }

    pub fn function(&mut self, function: &Function) -> TypeId {
        let mut params = Vec::new();
        for (index, &param) in function.params.iter().enumerate() {
            params.extend([self.string(&format!("v{index}")), self.param(param)]);
        }
        let result = self.word();
        let prototype = self.add("", BtfKind::FuncProto, function.params.len(), result, &params);
        let is_global = function.linkage != Linkage::Static;
        self.add(&function.name, BtfKind::Func, is_global.into(), prototype, &[])
    }

    /// Describes the `.maps` section, and returns the size of one definition. By libbpf's
    /// convention, each number is the length of an array that a member points to.
    pub fn maps<'a>(&mut self, maps: impl ExactSizeIterator<Item = &'a MapDef>) -> usize {
        const GLOBAL: u32 = 1;
        let (element, index) = (self.unsigned("unsigned char", 1), self.word());
        let count = maps.len();
        let (mut variables, mut bytes) = (Vec::new(), 0);
        for (position, map) in (0..).zip(maps) {
            let mut numbers = vec![
                ("type", map.map_type as u32),
                ("key_size", map.key_size),
                ("value_size", map.value_size),
                ("max_entries", map.max_entries),
                ("map_flags", map.flags),
            ];
            numbers.extend((self.loader == Loader::Foreign).then_some(("pinning", PIN_BY_NAME)));
            bytes = 8 * numbers.len() as u32;
            let mut members = Vec::new();
            for (member, &(name, number)) in (0..).zip(&numbers) {
                let array = self.add("", BtfKind::Array, 0, 0, &[element, index, number]);
                members.extend([self.string(name), self.pointer(array), 64 * member]);
            }
            let definition = self.add("", BtfKind::Struct, numbers.len(), bytes, &members);
            let variable = self.add(&map.name, BtfKind::Var, 0, definition, &[GLOBAL]);
            variables.extend([variable, position * bytes, bytes]);
        }
        self.add(MAPS_SECTION, BtfKind::Datasec, count, count as u32 * bytes, &variables);
        bytes as usize
    }

    /// Returns `.BTF` and `.BTF.ext`. In an object file, a function's `insn_off` is in bytes.
    pub fn finish<'a>(
        mut self,
        sections: impl Iterator<Item = (&'a str, &'a [FuncInfo])>,
    ) -> [Vec<u8>; 2] {
        let (mut info, mut lines) = (vec![size_of::<FuncInfo>() as u32], Vec::new());
        for (name, functions) in sections {
            let head = [self.string(name), functions.len() as u32];
            info.extend(head);
            info.extend(
                functions.iter().flat_map(|function| [function.insn_off, function.type_id]),
            );
            // If a program has line information, each function that it calls must have some.
            if self.loader == Loader::Foreign {
                const LINE_BYTES: u32 = 16;
                const FIRST_LINE: u32 = 1 << 10;
                let (file, text) = (self.string("ehbpf"), self.string("/* generated by ehbpf */"));
                lines.extend(lines.is_empty().then_some(LINE_BYTES));
                lines.extend(head);
                lines.extend(
                    functions
                        .iter()
                        .flat_map(|function| [function.insn_off, file, text, FIRST_LINE]),
                );
            }
        }
        let parts = [self.types.as_bytes(), &self.strings[..], info.as_bytes(), lines.as_bytes()];
        let [types, strings, info, lines] = parts;
        let [types_len, strings_len, info_len, lines_len] = parts.map(|part| part.len() as u32);
        let header = [PREAMBLE, 24, 0, types_len, types_len, strings_len];
        // No CO-RE relocations follow.
        let ext_header = [PREAMBLE, 32, 0, info_len, info_len, lines_len, info_len + lines_len, 0];
        [
            [header.as_bytes(), types, strings].concat(),
            [ext_header.as_bytes(), info, lines].concat(),
        ]
    }
}
