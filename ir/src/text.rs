//! The text form, for people and snapshots.

use std::fmt::{self, Debug, Display, Formatter};

use cranelift_entity::EntityRef;

use super::{
    AtomicOp, Callee, Constant, Function, Inst, MemoryOperand, Module, Operand, Terminator, Type,
    Value,
};

fn keyword(case: impl Debug) -> String {
    format!("{case:?}").to_lowercase()
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, map) in self.maps().iter() {
            writeln!(
                f,
                "{id} = {} {} key={} value={} entries={} flags={:#x}",
                keyword(map.map_type),
                map.name,
                map.key_size,
                map.value_size,
                map.max_entries,
                map.flags
            )?;
        }
        self.functions().iter().try_for_each(|(id, function)| write!(f, "{id} = {function}"))
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let params = self.params.iter().enumerate();
        let params =
            list(params.map(|(index, param)| format!("{}: {}", Value::new(index), keyword(param))));
        writeln!(
            f,
            "{} {}({params}) -> {} {{",
            keyword(self.linkage),
            self.name,
            keyword(self.result)
        )?;
        for (slot, size) in &self.slots {
            writeln!(f, "    {slot}: {size} bytes")?;
        }
        for &block in &self.layout {
            let data = &self.blocks[block];
            writeln!(f, "{block}:{}", if data.cold { " cold" } else { "" })?;
            for (result, inst) in &data.insts {
                match *result {
                    Some(value) if self.values[value] == Type::Ptr => {
                        writeln!(f, "    {value}: ptr = {inst}")?
                    }
                    Some(value) => writeln!(f, "    {value} = {inst}")?,
                    None => writeln!(f, "    {inst}")?,
                }
            }
            writeln!(f, "    {}", data.terminator)?;
        }
        writeln!(f, "}}")
    }
}

impl Display for Inst {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Binary(op, lhs, rhs) => write!(f, "{} {lhs}, {rhs}", keyword(op)),
            Self::Negate(operand) => write!(f, "negate {operand}"),
            Self::Low32(operand) => write!(f, "low32 {operand}"),
            Self::Cast(operand) => write!(f, "cast {operand}"),
            Self::Get(variable) => write!(f, "{variable}"),
            Self::Set(variable, operand) => write!(f, "{variable} = {operand}"),
            Self::Load(place) => write!(f, "load {place}"),
            Self::Store(place, operand) => write!(f, "store {place}, {operand}"),
            Self::Atomic(AtomicOp::CompareExchange(expected), place, new) => {
                write!(f, "atomic compareexchange {place}, {expected}, {new}")
            }
            Self::Atomic(op, place, operand) => {
                write!(f, "atomic {} {place}, {operand}", keyword(op))
            }
            Self::Call(Callee::Helper(helper), args) => {
                write!(f, "call {helper:?}({})", list(args))
            }
            Self::Call(Callee::Function(function), args) => {
                write!(f, "call {function}({})", list(args))
            }
        }
    }
}

impl Display for Terminator {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open => write!(f, "open"),
            Self::Jump(target) => write!(f, "jump {target}"),
            Self::Branch(compare, [lhs, rhs], [holds, fails]) => {
                write!(f, "if {} {lhs}, {rhs} then {holds} else {fails}", keyword(compare))
            }
            Self::Return(operand) => write!(f, "return {operand}"),
        }
    }
}

impl Display for MemoryOperand {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}{:+}]", keyword(self.width), self.base, self.offset)
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Value(value) => write!(f, "{value}"),
            Self::Constant(Constant::Int(value @ -1024..=1024)) => write!(f, "{value}"),
            Self::Constant(Constant::Int(value)) => write!(f, "{value:#x}"),
            Self::Constant(Constant::Slot(slot, 0)) => write!(f, "&{slot}"),
            Self::Constant(Constant::Slot(slot, offset)) => write!(f, "&{slot}{offset:+}"),
            Self::Constant(Constant::Map(map)) => write!(f, "{map}"),
            Self::Constant(Constant::MapValue(map, 0)) => write!(f, "&{map}"),
            Self::Constant(Constant::MapValue(map, offset)) => write!(f, "&{map}{offset:+}"),
            Self::Constant(Constant::Function(function)) => write!(f, "&{function}"),
        }
    }
}
