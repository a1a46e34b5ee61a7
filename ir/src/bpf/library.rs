//! An object that `bpftool gen object` links into somebody else's program, for libbpf or aya to
//! load.

use cranelift_entity::PrimaryMap;

use super::elf::{Loader, write};
use super::{
    CompiledFunction, Error, FRAME_LIMIT, RelocationTarget, STACK_LIMIT, compile_function,
};
use crate::{
    BinaryOp, BlockData, Compare, Constant, FuncId, Function, Helper, Inst, MapId, MemoryOperand,
    Module, Operand, Terminator, Type, Width,
};

/// Linux 6.1 rounds each frame's stack size up to a nonzero multiple of this. Later verifiers round
/// less.
const STACK_UNIT: usize = 32;

pub struct Library {
    pub object: Vec<u8>,
    /// The bytes of stack that are left for a caller, after the library's deepest chain of calls.
    pub stack_left: usize,
    /// The number of call frames that are left for a caller.
    pub frames_left: usize,
    /// The most bytes of stack that any one function has.
    pub largest_frame: usize,
}

/// Compiles a module of functions. A loader loads only those that a program calls, and finds each
/// map by name in a directory of pinned maps.
///
/// The linker has one namespace, so `prefix` is added to each function name that lacks it.
pub fn library(module: &Module, prefix: &str) -> Result<Library, Error> {
    crate::validate(module)?;
    let mut functions = module.functions().clone();
    for function in functions.values_mut() {
        if !function.name.starts_with(prefix) {
            function.name.insert_str(0, prefix);
        }
        look_up_map_values(function);
    }
    let compiled: PrimaryMap<FuncId, _> =
        functions.values().map(compile_function).collect::<Result<_, _>>()?;
    Ok(Library {
        stack_left: STACK_LIMIT.saturating_sub(costliest_chain(&compiled, |code| {
            code.stack_bytes.max(1).next_multiple_of(STACK_UNIT)
        })),
        frames_left: FRAME_LIMIT.saturating_sub(costliest_chain(&compiled, |_| 1)),
        largest_frame: compiled.values().map(|code| code.stack_bytes).max().unwrap_or(0),
        object: write(&functions, compiled, &module.maps(), Loader::Foreign)?,
    })
}

/// Returns the greatest sum of `cost` along a chain of calls and callbacks.
fn costliest_chain(
    compiled: &PrimaryMap<FuncId, CompiledFunction>,
    cost: impl Fn(&CompiledFunction) -> usize,
) -> usize {
    let mut chains = PrimaryMap::<FuncId, usize>::new();
    // A function comes after those that it calls.
    for code in compiled.values() {
        let callees = code.references.iter().filter_map(|&(_, symbol)| match symbol {
            RelocationTarget::Function(callee) => Some(chains[callee]),
            RelocationTarget::Map(_) => None,
        });
        chains.push(cost(code) + callees.max().unwrap_or(0));
    }
    chains.values().copied().max().unwrap_or(0)
}

/// Replaces constant map value addresses, which other loaders don't provide, with lookups at the
/// function's start. The kernel inlines an array lookup to a few instructions.
fn look_up_map_values(function: &mut Function) {
    let mut bases: Vec<(MapId, crate::Value)> = Vec::new();
    for &block in &function.layout {
        let mut insts = Vec::new();
        let mut replace = |operand: &mut Operand, insts: &mut Vec<_>| {
            let Operand::Constant(Constant::MapValue(map, offset)) = *operand else { return };
            let base = bases.iter().find(|base| base.0 == map).copied().unwrap_or_else(|| {
                bases.push((map, function.values.push(Type::Ptr)));
                bases[bases.len() - 1]
            });
            *operand = Operand::Value(base.1);
            if offset != 0 {
                let sum = function.values.push(Type::Ptr);
                let offset = Operand::int(offset.into());
                insts.push((Some(sum), Inst::Binary(BinaryOp::Add, *operand, offset)));
                *operand = Operand::Value(sum);
            }
        };
        let data = &mut function.blocks[block];
        for (result, mut inst) in std::mem::take(&mut data.insts) {
            inst.update_operands(|operand| replace(operand, &mut insts));
            insts.push((result, inst));
        }
        data.terminator.operands_mut().iter_mut().for_each(|operand| replace(operand, &mut insts));
        data.insts = insts;
    }
    if bases.is_empty() {
        return;
    }

    let (zero, key) = (Operand::int(0), Constant::Slot(function.slots.push(8), 0));
    let key = Operand::Constant(key);
    // The lookup can't fail, but the verifier requires a null check.
    let missing = BlockData { insts: Vec::new(), terminator: Terminator::Return(zero), cold: true };
    let missing = function.blocks.push(missing);
    function.layout.push(missing);
    for (map, base) in bases {
        let arguments = vec![Operand::Constant(Constant::Map(map)), key];
        let insts = vec![
            (None, Inst::Store(MemoryOperand { base: key, offset: 0, width: Width::U64 }, zero)),
            (Some(base), Inst::Call(Helper::MapLookupElem.into(), arguments)),
        ];
        let terminator = Terminator::Branch(
            Compare::Eq,
            [Operand::Value(base), zero],
            [missing, function.entry()],
        );
        let block = function.blocks.push(BlockData { insts, terminator, cold: false });
        function.layout.insert(0, block);
    }
}
