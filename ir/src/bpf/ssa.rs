//! Constructs SSA form: variables become values, with a block parameter at each join where they
//! differ.

use cranelift_entity::{EntitySet, SecondaryMap};
use foldhash::HashMap;

use super::flow;
use crate::{Block, Function, Inst, Invalid, Operand, Value, Variable};

/// The parameters of blocks, and what each block passes to the one that it jumps to.
#[derive(Default)]
pub(super) struct Joins {
    pub params: SecondaryMap<Block, Vec<Value>>,
    pub args: SecondaryMap<Block, Vec<Operand>>,
}

struct Phi {
    block: Block,
    variable: Variable,
    value: Value,
    /// The phi's arguments, one for each predecessor.
    args: Vec<Operand>,
}

struct Construction<'a> {
    function: &'a mut Function,
    predecessors: SecondaryMap<Block, Vec<Block>>,
    at_exit: HashMap<(Block, Variable), Operand>,
    at_join: HashMap<(Block, Variable), Value>,
    phis: Vec<Phi>,
    aliases: SecondaryMap<Value, Option<Operand>>,
}

/// Removes every `Get`, `Set` and `Cast`, and the arithmetic whose result is unused.
pub(super) fn construct(function: &mut Function) -> Result<Joins, Invalid> {
    let mut construction = Construction {
        predecessors: flow::predecessors(function),
        function,
        at_exit: HashMap::default(),
        at_join: HashMap::default(),
        phis: Vec::new(),
        aliases: SecondaryMap::new(),
    };
    construction.place_phis()?;
    construction.drop_trivial_phis();
    while construction.fold_constants() {
        construction.drop_trivial_phis();
    }
    construction.apply_aliases();
    Ok(construction.drop_unused())
}

fn resolve(aliases: &SecondaryMap<Value, Option<Operand>>, mut operand: Operand) -> Operand {
    while let Some(target) = operand.as_value().and_then(|value| aliases[value]) {
        operand = target;
    }
    operand
}

impl Construction<'_> {
    fn place_phis(&mut self) -> Result<(), Invalid> {
        let mut from_outside = Vec::new();
        for &block in &self.function.layout {
            self.function.blocks[block].insts.retain(|(result, inst)| {
                match (*result, inst) {
                    (_, &Inst::Set(variable, operand)) => {
                        self.at_exit.insert((block, variable), operand);
                    }
                    (Some(value), &Inst::Get(variable)) => {
                        match self.at_exit.get(&(block, variable)) {
                            Some(&operand) => self.aliases[value] = Some(operand),
                            None => from_outside.push((block, variable, value)),
                        }
                    }
                    (Some(value), &Inst::Cast(operand)) => self.aliases[value] = Some(operand),
                    _ => return true,
                }
                false
            });
        }
        for (block, variable, value) in from_outside {
            self.aliases[value] = Some(self.at_entry(block, variable)?);
        }
        // Finding one phi's arguments can add more phis.
        let mut next = 0;
        while let Some(&Phi { block, variable, .. }) = self.phis.get(next) {
            for index in 0..self.predecessors[block].len() {
                let from = self.predecessors[block][index];
                let arg = match self.at_exit.get(&(from, variable)) {
                    Some(&operand) => operand,
                    None => self.at_entry(from, variable)?,
                };
                self.phis[next].args.push(arg);
            }
            next += 1;
        }
        Ok(())
    }

    fn at_entry(&mut self, mut block: Block, variable: Variable) -> Result<Operand, Invalid> {
        while let [only] = self.predecessors[block][..] {
            if let Some(&operand) = self.at_exit.get(&(only, variable)) {
                return Ok(operand);
            }
            block = only;
        }
        if self.predecessors[block].is_empty() {
            let problem = format!("{variable} is read on a path that never sets it");
            return Err(Invalid { name: self.function.name.clone(), problem });
        }
        Ok(Operand::Value(*self.at_join.entry((block, variable)).or_insert_with(|| {
            let value = self.function.values.push(self.function.variables[variable]);
            self.phis.push(Phi { block, variable, value, args: Vec::new() });
            value
        })))
    }

    /// Replaces each phi that has only one argument, apart from itself, with that argument.
    fn drop_trivial_phis(&mut self) {
        self.phis.sort_by_key(|phi| phi.block);
        loop {
            let before = self.phis.len();
            self.phis.retain(|phi| {
                let args = phi.args.iter().map(|&arg| resolve(&self.aliases, arg));
                let mut others = args.filter(|&arg| arg != Operand::Value(phi.value));
                let first = others.next();
                let is_trivial = others.all(|arg| Some(arg) == first);
                if is_trivial {
                    self.aliases[phi.value] = first;
                }
                !is_trivial
            });
            if self.phis.len() == before {
                break;
            }
        }
    }

    /// Replaces arithmetic on constants with its result. Returns whether there was any.
    fn fold_constants(&mut self) -> bool {
        let mut folded = false;
        for &block in &self.function.layout {
            self.function.blocks[block].insts.retain(|(result, inst)| {
                let known =
                    |operand| resolve(&self.aliases, operand).as_int().map(|int| int as u64);
                let constant = match *inst {
                    Inst::Binary(op, lhs, rhs) => {
                        known(lhs).zip(known(rhs)).map(|(lhs, rhs)| op.apply(lhs, rhs))
                    }
                    Inst::Negate(operand) => known(operand).map(u64::wrapping_neg),
                    Inst::Low32(operand) => known(operand).map(|int| int & u64::from(u32::MAX)),
                    _ => None,
                };
                if let (Some(value), Some(constant)) = (*result, constant) {
                    self.aliases[value] = Some(Operand::int(constant as i64));
                    folded = true;
                }
                constant.is_none()
            });
        }
        folded
    }

    fn apply_aliases(&mut self) {
        let update = |operand: &mut Operand| *operand = resolve(&self.aliases, *operand);
        self.phis.iter_mut().flat_map(|phi| &mut phi.args).for_each(update);
        for &block in &self.function.layout {
            let data = &mut self.function.blocks[block];
            data.insts.iter_mut().for_each(|(_, inst)| inst.update_operands(update));
            data.terminator.operands_mut().iter_mut().for_each(update);
        }
    }

    fn drop_unused(self) -> Joins {
        let mut inputs = SecondaryMap::<Value, Vec<Operand>>::new();
        let mut needed = Vec::new();
        for phi in &self.phis {
            inputs[phi.value].clone_from(&phi.args);
        }
        for &block in &self.function.layout {
            let data = &self.function.blocks[block];
            needed.extend(data.terminator.operands());
            for (result, inst) in &data.insts {
                let list = match *result {
                    Some(value) if inst.is_pure() => &mut inputs[value],
                    _ => &mut needed,
                };
                inst.for_each_operand(|operand| list.push(operand));
            }
        }
        let mut used = EntitySet::new();
        while let Some(operand) = needed.pop() {
            if let Some(value) = operand.as_value().filter(|&value| used.insert(value)) {
                needed.append(&mut inputs[value]);
            }
        }

        for data in self.function.blocks.values_mut() {
            data.insts.retain(|(result, inst)| {
                !inst.is_pure() || result.is_some_and(|value| used.contains(value))
            });
        }
        let mut joins = Joins::default();
        for phi in self.phis.iter().filter(|phi| used.contains(phi.value)) {
            joins.params[phi.block].push(phi.value);
            for (&from, &arg) in self.predecessors[phi.block].iter().zip(&phi.args) {
                joins.args[from].push(arg);
            }
        }
        joins
    }
}
