//! This process's own mappings, in the form that each walker wants.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use ehbpf_compiler::elf::Headers;
use ehbpf_compiler::{Artifact, Code};
use framehop::x86_64::UnwinderX86_64;
use framehop::{ExplicitModuleSectionInfo, MustNotAllocateDuringUnwind, Unwinder};
use object::{Object, ObjectSection};

pub struct Modules {
    compiled: Vec<(Range<u64>, u64, Artifact)>,
    pub framehop: UnwinderX86_64<Vec<u8>, MustNotAllocateDuringUnwind>,
    pub stack_top: u64,
}

impl Modules {
    pub fn of_this_process() -> Result<Self> {
        let mut modules =
            Self { compiled: Vec::new(), framehop: UnwinderX86_64::new(), stack_top: 0 };
        let hex = |text| u64::from_str_radix(text, 16);
        let maps = fs::read_to_string("/proc/self/maps")?;
        for line in maps.lines() {
            let fields: Vec<_> = line.splitn(6, ' ').map(str::trim).collect();
            let [addresses, rights, offset, _, _, path] = fields[..] else {
                continue;
            };
            let (start, end) =
                addresses.split_once('-').context("malformed line in /proc/self/maps")?;
            if path == "[stack]" {
                modules.stack_top = hex(end)?;
            } else if rights.contains('x') && path.starts_with('/') {
                modules.add(path, hex(start)?..hex(end)?, hex(offset)?)?;
            }
        }
        Ok(modules)
    }

    fn add(&mut self, path: &str, addresses: Range<u64>, offset: u64) -> Result<()> {
        let bytes = fs::read(path)?;
        let mapped =
            Headers::read(&&bytes[..])?.mapping_address(offset, addresses.end - addresses.start);
        let bias = addresses.start - mapped.context("a mapping outside every segment")?;
        self.compiled.push((addresses.clone(), bias, ehbpf_compiler::compile(&bytes)?));

        let elf = object::File::parse(&*bytes)?;
        let range = |name| elf.section_by_name(name).map(|s| s.address()..s.address() + s.size());
        let data = |name| Some(elf.section_by_name(name)?.data().ok()?.to_vec());
        let sections = ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..Default::default()
        };
        self.framehop.add_module(framehop::Module::new(path.into(), addresses, bias, sections));
        Ok(())
    }

    #[inline]
    pub fn code_at(&self, address: u64) -> Code<'_> {
        match self.compiled.iter().find(|module| module.0.contains(&address)) {
            Some((_, bias, artifact)) => Code::Table { table: artifact.table(), bias: *bias },
            None => Code::Unknown,
        }
    }
}
