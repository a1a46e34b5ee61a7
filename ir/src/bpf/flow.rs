//! Puts the control-flow graph in the shape that register allocation needs.

use cranelift_entity::SecondaryMap;

use crate::{Block, BlockData, Function, Operand, Terminator};

/// Removes empty and dead blocks, splits critical edges, and propagates which blocks are cold.
pub(super) fn tidy(function: &mut Function) {
    skip_empty_blocks(function);
    function.drop_dead_blocks();
    split_critical_edges(function);
    let hot = function.reachable(|block| !block.cold);
    for (block, data) in &mut function.blocks {
        data.cold = !hot.contains(block);
    }
}

pub(super) fn predecessors(function: &Function) -> SecondaryMap<Block, Vec<Block>> {
    let mut predecessors = SecondaryMap::<_, Vec<_>>::with_capacity(function.blocks.len());
    for &block in &function.layout {
        for &target in function.blocks[block].terminator.successors() {
            predecessors[target].push(block);
        }
    }
    predecessors
}

/// Replaces with a jump each branch of `source` that compares two constants in `resolved`, its SSA
/// form. Returns whether there was one.
pub(super) fn fold_branches(source: &mut Function, resolved: &Function) -> bool {
    let mut folded = false;
    for &block in &resolved.layout {
        if let Terminator::Branch(compare, operands, _) = resolved.blocks[block].terminator
            && let [Some(lhs), Some(rhs)] = operands.map(Operand::as_int)
        {
            let terminator = &mut source.blocks[block].terminator;
            let taken = usize::from(!compare.holds(lhs as u64, rhs as u64));
            *terminator = Terminator::Jump(terminator.successors()[taken]);
            folded = true;
        }
    }
    folded
}

fn skip_empty_blocks(function: &mut Function) {
    for &block in function.layout.iter().rev() {
        let mut terminator = function.blocks[block].terminator;
        for target in terminator.successors_mut() {
            // Bounded, since empty blocks can form a cycle.
            for _ in 0..function.layout.len() {
                let data = &function.blocks[*target];
                match data.terminator {
                    Terminator::Jump(next) if data.insts.is_empty() && !data.cold => *target = next,
                    _ => break,
                }
            }
        }
        function.blocks[block].terminator = match terminator {
            Terminator::Branch(_, _, [holds, fails]) if holds == fails => Terminator::Jump(holds),
            other => other,
        };
    }
}

/// Inserts a block for the moves on each edge from a branch to a join. For a forward edge it goes
/// just before the join, out of the way of the branch's other path.
fn split_critical_edges(function: &mut Function) {
    let predecessors = predecessors(function);
    let mut position = SecondaryMap::new();
    for (index, &block) in function.layout.iter().enumerate() {
        position[block] = 3 * index + 1;
    }
    for block in function.layout.clone() {
        let Terminator::Branch(compare, operands, mut targets) = function.blocks[block].terminator
        else {
            continue;
        };
        for target in targets.iter_mut().filter(|target| predecessors[**target].len() > 1) {
            let terminator = Terminator::Jump(*target);
            let cold = function.blocks[*target].cold;
            let edge = function.blocks.push(BlockData { terminator, cold, ..BlockData::default() });
            let is_forward = position[*target] > position[block];
            position[edge] = if is_forward { position[*target] - 1 } else { position[block] + 1 };
            function.layout.push(edge);
            *target = edge;
        }
        function.blocks[block].terminator = Terminator::Branch(compare, operands, targets);
    }
    function.layout.sort_by_key(|&block| position[block]);
}
