//! The maps and functions of one BPF object.

use std::cell::{Ref, RefCell};

use cranelift_entity::{PrimaryMap, entity_impl};

use super::{Builder, Function, Linkage, MapDef, MapId, Param, ProgramType, Ptr};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FuncId(u32);
entity_impl!(FuncId, "fn");

/// A set of maps and functions. A function gets its id only once it is complete, so none can be
/// recursive. One function may be defined while another is being built.
#[derive(Debug, Default)]
pub struct Module {
    maps: RefCell<PrimaryMap<MapId, MapDef>>,
    functions: RefCell<PrimaryMap<FuncId, Function>>,
}

impl Module {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn map(&self, definition: MapDef) -> MapId {
        self.maps.borrow_mut().push(definition)
    }

    /// Defines an entry point. `body` gets the program's context.
    pub fn program(
        &self,
        name: &str,
        program_type: ProgramType,
        body: impl for<'f> FnOnce(&'f Builder<'f>, Ptr<'f>),
    ) -> FuncId {
        let params = [Param::Context(program_type)];
        self.function(name, Linkage::Program(program_type), &params, |b| body(b, b.ptr_param(0)))
    }

    pub fn function(
        &self,
        name: &str,
        linkage: Linkage,
        params: &[Param],
        body: impl for<'f> FnOnce(&'f Builder<'f>),
    ) -> FuncId {
        let builder = Builder::new(self, Function::new(name, linkage, params));
        body(&builder);
        let function = builder.finish();
        self.functions.borrow_mut().push(function)
    }

    /// Declares a global function that was compiled earlier. Pass its code to
    /// [`object_with`](crate::bpf::object_with).
    pub fn import(&self, name: &str, params: &[Param]) -> FuncId {
        let mut function = Function::new(name, Linkage::Global, params);
        function.layout.clear();
        self.functions.borrow_mut().push(function)
    }

    pub fn maps(&self) -> Ref<'_, PrimaryMap<MapId, MapDef>> {
        self.maps.borrow()
    }

    pub fn functions(&self) -> Ref<'_, PrimaryMap<FuncId, Function>> {
        self.functions.borrow()
    }
}
