//! Writes a module as a BPF ELF object.

use std::collections::BTreeMap;
use std::ffi::CStr;

use cranelift_entity::PrimaryMap;
use object::write::{self, Object, Relocation, SectionId, SymbolId, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SectionKind, SymbolFlags, SymbolKind,
    SymbolScope, elf,
};
use zerocopy::IntoBytes;

use super::btf::{BtfWriter, MAPS_SECTION};
use super::{CompiledFunction, Error, FuncInfo, Insn, RelocationTarget, compile, insn};
use crate::{FuncId, Function, Linkage, MapDef, MapId, Module};

pub const LICENSE: &CStr = c"Dual MIT/GPL";
const TEXT_SECTION: &str = ".text";

/// Who will load an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loader {
    Own,
    /// libbpf or aya, after the object is linked with a program that has a licence and line
    /// information.
    Foreign,
}

/// A function's position in the object.
struct FunctionPosition {
    section: SectionId,
    offset: u64,
    symbol: SymbolId,
}

/// Compiles a module to an object with BTF, which `link` makes ready to load.
pub fn object(module: &Module) -> Result<Vec<u8>, Error> {
    object_with(module, Vec::new())
}

/// Like [`object()`], but also takes the code of the module's imports.
pub fn object_with(
    module: &Module,
    imports: Vec<(FuncId, CompiledFunction)>,
) -> Result<Vec<u8>, Error> {
    let mut compiled = compile(module)?;
    for (id, code) in imports {
        compiled[id] = code;
    }
    if let Some((id, _)) = compiled.iter().find(|(_, code)| code.insns.is_empty()) {
        return Err(Error::Link(format!("no code for `{}`", module.functions()[id].name)));
    }
    write(&module.functions(), compiled, &module.maps(), Loader::Own)
}

pub(super) fn write(
    functions: &PrimaryMap<FuncId, Function>,
    compiled: PrimaryMap<FuncId, CompiledFunction>,
    maps: &PrimaryMap<MapId, MapDef>,
    loader: Loader,
) -> Result<Vec<u8>, Error> {
    let mut file = Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
    let mut btf = BtfWriter::new(loader);
    // Leave out unused maps for other loaders, which create every map that they find.
    let is_wanted = |map| {
        let mut references = compiled.values().flat_map(|code| &code.references);
        loader == Loader::Own || references.any(|&(_, symbol)| symbol == RelocationTarget::Map(map))
    };
    let maps: Vec<_> = maps.iter().filter(|&(map, _)| is_wanted(map)).collect();
    let maps = add_maps(&mut file, &mut btf, &maps);

    let mut sections = BTreeMap::<&str, (SectionId, Vec<FuncInfo>)>::new();
    let mut placed = PrimaryMap::<FuncId, FunctionPosition>::new();
    for (function, (_, mut code)) in functions.values().zip(compiled) {
        let name = match function.linkage {
            Linkage::Program(program_type) => program_type.section(),
            Linkage::Static | Linkage::Global => TEXT_SECTION,
        };
        let (section, infos) = sections.entry(name).or_insert_with(|| {
            (file.add_section(Vec::new(), name.into(), SectionKind::Text), Vec::new())
        });
        let section = *section;

        let mut relocations = Vec::new();
        for &(at, target) in &code.references {
            let insn = &mut code.insns[at];
            let (symbol, r_type) = match target {
                RelocationTarget::Map(map) => (maps[&map], elf::R_BPF_64_64),
                RelocationTarget::Function(callee) if insn.code == insn::CALL => {
                    (placed[callee].symbol, elf::R_BPF_64_32)
                }
                // libbpf accepts a static function's address only as an offset in its section.
                RelocationTarget::Function(callback) => {
                    insn.imm = placed[callback].offset as i32;
                    (file.section_symbol(placed[callback].section), elf::R_BPF_64_64)
                }
            };
            relocations.push((
                (at * size_of::<Insn>()) as u64,
                symbol,
                RelocationFlags::Elf { r_type },
            ));
        }
        let bytes = code.insns.as_bytes();
        let offset = file.append_section_data(section, bytes, 8);
        for (at, symbol, flags) in relocations {
            file.add_relocation(
                section,
                Relocation { offset: offset + at, symbol, addend: 0, flags },
            )?;
        }

        let mut symbol =
            global_symbol(&function.name, SymbolKind::Text, section, offset, bytes.len());
        if function.linkage == Linkage::Static {
            symbol.scope = SymbolScope::Compilation;
        }
        placed.push(FunctionPosition { section, offset, symbol: file.add_symbol(symbol) });
        infos.push(FuncInfo { insn_off: offset as u32, type_id: btf.function(function) });
    }

    let [types, ext] = btf.finish(sections.iter().map(|(&name, (_, infos))| (name, &infos[..])));
    // The linker rejects two licences that differ at all, so a library leaves the licence to the
    // program.
    let license = ("license", SectionKind::Data, LICENSE.to_bytes_with_nul());
    let license = (loader == Loader::Own).then_some(license);
    let btf = [(".BTF", SectionKind::Other, &types[..]), (".BTF.ext", SectionKind::Other, &ext)];
    for (name, kind, data) in license.into_iter().chain(btf) {
        let section = file.add_section(Vec::new(), name.into(), kind);
        file.append_section_data(section, data, 4);
    }
    Ok(file.write()?)
}

fn add_maps(
    file: &mut Object<'_>,
    btf: &mut BtfWriter,
    maps: &[(MapId, &MapDef)],
) -> BTreeMap<MapId, SymbolId> {
    if maps.is_empty() {
        return BTreeMap::new();
    }
    let blank = vec![0; btf.maps(maps.iter().map(|&(_, map)| map))];
    let section = file.add_section(Vec::new(), MAPS_SECTION.into(), SectionKind::Data);
    let mut add = |map: &MapDef| {
        let offset = file.append_section_data(section, &blank, 8);
        file.add_symbol(global_symbol(&map.name, SymbolKind::Data, section, offset, blank.len()))
    };
    maps.iter().map(|&(id, map)| (id, add(map))).collect()
}

fn global_symbol(
    name: &str,
    kind: SymbolKind,
    section: SectionId,
    value: u64,
    size: usize,
) -> write::Symbol {
    write::Symbol {
        name: name.into(),
        value,
        size: size as u64,
        kind,
        scope: SymbolScope::Dynamic,
        weak: false,
        section: SymbolSection::Section(section),
        flags: SymbolFlags::None,
    }
}
