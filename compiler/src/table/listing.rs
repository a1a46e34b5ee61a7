//! The table as text: its parts, its rules and its rows.

use std::fmt;

use super::Table;
use super::layout::*;
use crate::Arch;

/// What `ehbpf dump --table` prints. Not a stable format.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TableHeader { rule_count, slot_count, .. } = self.header();
        let (arch, bytes) = (self.arch, self.as_bytes().len());
        writeln!(f, "{bytes} bytes for {arch}: {rule_count} rules, {slot_count} slots")?;
        for CodeSpan { start, len, .. } in self.spans() {
            let blocks = len >> (BLOCK_SHIFT + arch.instruction_shift());
            writeln!(f, "span {start:#x}..{:#x}: {blocks} blocks", start + len)?;
        }
        for (number, &word) in self.words().iter().enumerate() {
            write!(f, "rule {number}: {:016x} {:?}", word.0, word.kind())?;
            match self.record(word).filter(|_| word.kind() == RuleKind::Extended) {
                Some((flags, steps)) => self.list_record(f, flags, steps)?,
                None => match self.decode(word) {
                    Some(rule) => writeln!(f, " {}", rule.display(arch))?,
                    None => writeln!(f)?,
                },
            }
        }
        self.ranges().try_for_each(|(range, number)| writeln!(f, "{range:#x?} rule {number}"))
    }
}

impl Table {
    fn list_record(
        &self,
        f: &mut fmt::Formatter<'_>,
        flags: u32,
        steps: &[RuleStep],
    ) -> fmt::Result {
        for (flag, name) in [
            (SIGNAL, "signal"),
            (MAY_SWITCH_STACK, "may-switch-stack"),
            (MAY_KEEP_SP, "may-keep-sp"),
        ] {
            if flags & flag != 0 {
                write!(f, " {name}")?;
            }
        }
        writeln!(f)?;
        for step @ RuleStep { operand, detail, .. } in steps {
            let base = cell_name(self.arch, step.base);
            write!(f, "    {} = ", cell_name(self.arch, step.target))?;
            match (step.kind, self.bytecode(step)) {
                (step::ADD, _) => writeln!(f, "{base}{operand:+}")?,
                (step::LOAD, _) => writeln!(f, "*({base}{operand:+})")?,
                (step::PLT, _) => {
                    writeln!(f, "{base}, {operand:+} if pc & {PLT_MASK} >= {detail}")?
                }
                (step::RUN, Some(code)) => writeln!(f, "run {}", code.display(self.arch))?,
                _ => writeln!(f, "lost")?,
            }
        }
        Ok(())
    }
}

fn cell_name(arch: Arch, cell: u8) -> String {
    match arch.register(cell) {
        Some(register) => register.display(arch).to_string(),
        None if cell == arch.cfa_cell() => "cfa".into(),
        None => "bias".into(),
    }
}
