//! Names the addresses of one running process, as they are asked for.

use anyhow::Result;
use ehbpf_symbolize::{Frame, Options, Symbolizer};
use foldhash::HashMap;

use super::jit::JitNames;
use crate::binary::{BinaryId, TargetBinary};
use crate::host::Warnings;
use crate::process::{PolledProcess, RuntimeAddress, StackFrame};

pub struct ProcessSymbolizer {
    process: PolledProcess,
    options: Options,
    /// The symbolizer of each binary, or `None` if the binary can't be read.
    symbolizers: HashMap<BinaryId, Option<Symbolizer>>,
    jit_names: Option<JitNames>,
    /// Whether the JIT's files have been checked for changes in the present batch.
    is_jit_current: bool,
    warnings: Warnings,
}

impl ProcessSymbolizer {
    pub fn open(pid: u32, options: Options, warnings: &Warnings) -> Result<Self> {
        Ok(Self {
            process: PolledProcess::open(pid)?,
            options,
            symbolizers: HashMap::default(),
            jit_names: None,
            is_jit_current: false,
            warnings: warnings.clone(),
        })
    }

    /// Begins a batch of addresses, which may be newer than what is known of the process.
    pub fn start_batch(&mut self) {
        for binary in self.process.start_batch() {
            self.symbolizers.remove(&binary);
        }
        self.is_jit_current = false;
    }

    /// Returns the functions at an address that was taken before the batch began, inlined ones
    /// first.
    pub fn lookup(&mut self, address: RuntimeAddress) -> Vec<Frame> {
        match self.process.frame(address) {
            StackFrame::Native { binary, address } => {
                let open = || open(binary, &self.options, &self.warnings);
                let Some(symbolizer) = self.symbolizers.entry(binary.id).or_insert_with(open)
                else {
                    return Vec::new();
                };
                let frames = symbolizer.lookup(address.0);
                self.warnings.extend(symbolizer.take_warnings());
                frames
            }
            StackFrame::Jit(address) => Vec::from_iter(self.jit_names().lookup(address, None)),
            StackFrame::Interpreted(_) | StackFrame::Kernel(_) | StackFrame::Unknown(_) => {
                Vec::new()
            }
        }
    }

    /// Reads the JIT's files, unless they have not changed.
    fn jit_names(&mut self) -> &JitNames {
        let files = self.process.jit_files();
        if !std::mem::replace(&mut self.is_jit_current, true) {
            files.look_for_map();
            self.jit_names.take_if(|names| names.version != files.version());
        }
        self.jit_names.get_or_insert_with(|| JitNames::read(files, &self.warnings))
    }
}

fn open(binary: &TargetBinary, options: &Options, warnings: &Warnings) -> Option<Symbolizer> {
    let cause = match (&binary.contents, binary.compiled()) {
        (Some(contents), _) => match contents.open(&binary.path) {
            Ok(file) => return Some(Symbolizer::new(file, options)),
            Err(error) => format!("{error:#}"),
        },
        (None, compiled) => compiled?.as_ref().err()?.clone(),
    };
    warnings.add(format!("no names for {}: {cause}", binary.path.display()));
    None
}
