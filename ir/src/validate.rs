//! Finds mistakes in IR, and names them better than the kernel's verifier would.

use cranelift_entity::{EntityRef, EntitySet, SecondaryMap};
use foldhash::HashSet;
use petgraph::algo::dominators::{Dominators, simple_fast};
use petgraph::graph::NodeIndex;

use super::{
    Block, Callee, Constant, Function, Inst, Linkage, MemoryOperand, Module, Operand, Param,
    Terminator, Type, Value, Width,
};

/// A bug in the code that wrote the IR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid IR in `{name}`: {problem}")]
pub struct Invalid {
    /// The name of the function or map.
    pub name: String,
    pub problem: String,
}

type ValidationResult = Result<(), String>;

fn require(holds: bool, problem: &str) -> ValidationResult {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

pub fn validate(module: &Module) -> Result<(), Invalid> {
    let (maps, functions) = (module.maps(), module.functions());
    let blame = |name: &str, problem| Invalid { name: name.to_owned(), problem };
    let mut seen = HashSet::default();
    for name in maps.values().map(|map| &map.name).chain(functions.values().map(|f| &f.name)) {
        require(is_identifier(name), "the name is not a C identifier")
            .and(require(seen.insert(name), "the name is used twice"))
            .map_err(|problem| blame(name, problem))?;
    }
    functions.values().try_for_each(|function| {
        signature(function)
            .and_then(|()| body(module, function))
            .map_err(|problem| blame(&function.name, problem))
    })
}

/// Returns whether `name` is a C identifier, which is all that BTF allows.
fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn signature(function: &Function) -> ValidationResult {
    require(function.params.len() <= 5, "more than five parameters")?;
    if function.linkage != Linkage::Static {
        require(function.result == Type::Int, "only a static function can return a pointer")?;
    }
    let describable = |param: &Param| match param {
        Param::Int | Param::Memory(_) => true,
        Param::Context(program_type) => program_type.context_struct().is_some(),
        Param::Ptr => false,
    };
    require(
        function.linkage != Linkage::Global || function.params.iter().all(describable),
        "a global function takes only integers, sized memory, or a context with a BTF struct",
    )
}

fn body(module: &Module, function: &Function) -> ValidationResult {
    if function.is_import() {
        return Ok(());
    }
    let mut placed = EntitySet::new();
    require(function.layout.iter().all(|&block| placed.insert(block)), "a label is placed twice")?;
    let mut checker = Validator {
        module,
        function,
        dominators: simple_fast(&function.graph(), node(function.entry())),
        homes: SecondaryMap::new(),
    };
    for index in 0..function.params.len() {
        checker.homes[Value::new(index)] = Some(function.entry());
    }
    for &block in &function.layout {
        let data = &function.blocks[block];
        for (result, inst) in &data.insts {
            checker
                .inst(block, *result, inst)
                .map_err(|problem| format!("{block}: `{inst}`: {problem}"))?;
            if let Some(value) = *result {
                checker.homes[value] = Some(block);
            }
        }
        let terminator = &data.terminator;
        require(
            terminator.successors().iter().all(|&target| placed.contains(target)),
            "the label is never placed",
        )
        .and_then(|()| checker.terminator(block, terminator))
        .map_err(|problem| format!("{block}: `{terminator}`: {problem}"))?;
    }
    Ok(())
}

fn node(block: Block) -> NodeIndex {
    NodeIndex::new(block.index())
}

struct Validator<'a> {
    module: &'a Module,
    function: &'a Function,
    dominators: Dominators<NodeIndex>,
    /// The defining block of each value seen so far.
    homes: SecondaryMap<Value, Option<Block>>,
}

impl Validator<'_> {
    fn inst(&self, block: Block, result: Option<Value>, inst: &Inst) -> ValidationResult {
        let mut operands = Ok(());
        inst.for_each_operand(|operand| {
            if operands.is_ok() {
                operands = self.operand(block, operand);
            }
        });
        operands?;
        let result = result.map(|value| self.function.values[value]);
        match inst {
            Inst::Load(place) => {
                require(
                    result == Some(Type::Int) || place.width == Width::U64,
                    "a pointer has 8 bytes",
                )?;
                self.place(place)
            }
            Inst::Store(place, value) => {
                let is_int = self.function.type_of(*value) == Type::Int;
                require(is_int || place.width == Width::U64, "a pointer has 8 bytes")?;
                self.place(place)
            }
            Inst::Atomic(_, place, _) => {
                require(place.width.bytes() >= 4, "an atomic has 4 or 8 bytes")?;
                self.place(place)
            }
            Inst::Call(callee, args) => self.call(*callee, args, result),
            // The builder's Rust types rule out mistakes in the other instructions.
            _ => Ok(()),
        }
    }

    fn call(&self, callee: Callee, args: &[Operand], result: Option<Type>) -> ValidationResult {
        let returns = match callee {
            Callee::Helper(helper) => {
                if helper.params().len() != args.len() {
                    return Err(format!("the helper takes ({})", helper.params().join(", ")));
                }
                helper.result()
            }
            Callee::Function(id) => {
                let callee = &self.module.functions()[id];
                require(
                    !matches!(callee.linkage, Linkage::Program(_)),
                    "a program can't be called",
                )?;
                let types = args.iter().map(|&arg| self.function.type_of(arg));
                require(
                    types.eq(callee.params.iter().map(|param| param.ty())),
                    "the arguments don't match the parameters",
                )?;
                callee.result
            }
        };
        require(result == Some(returns), "the callee returns the other type")
    }

    fn terminator(&self, block: Block, terminator: &Terminator) -> ValidationResult {
        terminator.operands().iter().try_for_each(|&operand| self.operand(block, operand))?;
        match *terminator {
            Terminator::Open => Err("the function can end without a return".to_owned()),
            Terminator::Return(result) => require(
                self.function.type_of(result) == self.function.result || result.as_int() == Some(0),
                "the function returns both integers and pointers",
            ),
            Terminator::Jump(_) | Terminator::Branch(..) => Ok(()),
        }
    }

    fn operand(&self, block: Block, operand: Operand) -> ValidationResult {
        match operand {
            Operand::Value(value) => {
                let dominates = |home| {
                    let mut above = self.dominators.dominators(node(block)).into_iter().flatten();
                    above.any(|dominator| dominator == node(home))
                };
                require(
                    self.homes[value].is_some_and(dominates),
                    "an operand is not defined on every path to here",
                )
            }
            Operand::Constant(Constant::MapValue(map, _)) => require(
                self.module.maps()[map].is_directly_addressable(),
                "only a one-entry array has a constant address",
            ),
            Operand::Constant(Constant::Function(id)) => require(
                self.module.functions()[id].linkage == Linkage::Static,
                "a callback must be static",
            ),
            Operand::Constant(_) => Ok(()),
        }
    }

    fn place(&self, place: &MemoryOperand) -> ValidationResult {
        let (start, size) = match place.base {
            Operand::Constant(Constant::Slot(slot, start)) => {
                (start, self.function.slots[slot] as i64)
            }
            Operand::Constant(Constant::MapValue(map, start)) => {
                (start, self.module.maps()[map].value_size.into())
            }
            _ => return Ok(()),
        };
        let start = i64::from(start) + i64::from(place.offset);
        require(
            start >= 0 && start + place.width.bytes() as i64 <= size,
            "the access is out of bounds",
        )
    }
}
