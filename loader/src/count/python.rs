//! Gives each Python frame a location. Such a frame brings its names with it.

use std::sync::Arc;

use ehbpf_cpython::{Code, PythonFrame};
use foldhash::HashMap;

use crate::profile::{LocationId, Module, ModuleId, Profile, SourceFrame, SourceInfo};

/// The remembered frames are forgotten when there are this many, since each holds on to its code.
const MAX_KNOWN: usize = 1 << 15;

pub struct PythonModule {
    id: ModuleId,
    /// The locations by the address of their code, which is kept so that no other takes its place, and by
    /// their instruction.
    known: HashMap<(usize, i32), (Arc<Code>, LocationId)>,
}

impl PythonModule {
    pub fn new(profile: &mut Profile) -> Self {
        Self { id: profile.add_module(Module::python()), known: HashMap::default() }
    }

    pub fn locate(&mut self, profile: &mut Profile, frame: &PythonFrame) -> LocationId {
        if self.known.len() == MAX_KNOWN {
            self.known.clear();
        }
        let PythonFrame { code, instruction } = frame;
        let add = || {
            let source = SourceFrame {
                function: profile.text(&code.name),
                file: Some(profile.text(&code.file)),
                line: code.line(*instruction).unwrap_or(0),
            };
            let names = SourceInfo { frames: Box::new([source]), function_start: None };
            (code.clone(), profile.named_location(self.id, 0, names))
        };
        self.known.entry((Arc::as_ptr(code).addr(), *instruction)).or_insert_with(add).1
    }
}
