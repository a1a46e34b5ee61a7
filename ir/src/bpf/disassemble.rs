//! Instructions as text, close to the notation of the verifier's log.

use std::fmt::{self, Display, Formatter, Write};

use super::insn::{self, InsnKind};
use super::{Error, Insn, RelocationTarget, compile};
use crate::{BinaryOp, Compare, Helper, Module, Width};

/// Displays instructions, one per line, each after its index.
pub struct Listing<'a>(pub &'a [Insn]);

impl Listing<'_> {
    /// Returns each instruction's index and text.
    pub fn lines(&self) -> impl Iterator<Item = (usize, String)> {
        lines(self.0)
    }
}

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        lines(self.0).try_for_each(|(at, text)| writeln!(f, "{at:5}: {text}"))
    }
}

/// Compiles a module and lists each function, with the names of the maps and functions it uses.
pub fn disassemble(module: &Module) -> Result<String, Error> {
    let (maps, functions) = (module.maps(), module.functions());
    let mut out = String::new();
    for (id, code) in &compile(module)? {
        let _ = writeln!(out, "{}: ; {} bytes of stack", functions[id].name, code.stack_bytes);
        for (at, text) in lines(&code.insns) {
            let _ = match code.references.iter().find(|&&(index, _)| index == at) {
                Some(&(_, RelocationTarget::Map(map))) => {
                    writeln!(out, "{at:5}: {text} ; {}", maps[map].name)
                }
                Some(&(_, RelocationTarget::Function(callee))) => {
                    writeln!(out, "{at:5}: {text} ; {}", functions[callee].name)
                }
                None => writeln!(out, "{at:5}: {text}"),
            };
        }
    }
    Ok(out)
}

fn lines(insns: &[Insn]) -> impl Iterator<Item = (usize, String)> {
    let mut rest = insns.iter().copied().enumerate();
    std::iter::from_fn(move || {
        let (at, insn) = rest.next()?;
        let text = match insn.code {
            insn::LOAD_WIDE => rest.next().map(|(_, high)| wide(insn, high)),
            _ => narrow(at, insn),
        };
        Some((at, text.unwrap_or_else(|| format!("unknown {insn:?}"))))
    })
}

fn wide(insn: Insn, high: Insn) -> String {
    let dst = insn.dst();
    match insn.src() {
        insn::PSEUDO_MAP_FD => format!("r{dst} = map[{}]", insn.imm),
        insn::PSEUDO_MAP_VALUE => format!("r{dst} = &map[{}]{:+}", insn.imm, high.imm),
        insn::PSEUDO_FUNC => format!("r{dst} = &pc{:+}", insn.imm),
        _ => format!("r{dst} = {:#x}", insn.wide_imm(high)),
    }
}

fn narrow(at: usize, insn: Insn) -> Option<String> {
    let (dst, src) = (insn.dst(), insn.src());
    let imm = match insn.imm {
        ..=1024 => insn.imm.to_string(),
        imm => format!("{imm:#x}"),
    };
    let rhs = if insn.by_register() { format!("r{src}") } else { imm.clone() };
    let memory = |width: Width, base| format!("*(u{} *)(r{base} {:+})", width.bits(), insn.offset);
    let target = at as i64 + 1 + i64::from(insn.offset);
    Some(match insn.kind()? {
        InsnKind::Move => format!("r{dst} = {rhs}"),
        InsnKind::Move32 => format!("w{dst} = {}", rhs.replace('r', "w")),
        InsnKind::Binary(op) => format!("r{dst} {}= {rhs}", operator(op)),
        InsnKind::Negate => format!("r{dst} = -r{dst}"),
        InsnKind::Load(width) => format!("r{dst} = {}", memory(width, src)),
        InsnKind::Store(width) => format!("{} = r{src}", memory(width, dst)),
        InsnKind::StoreImmediate(width) => format!("{} = {imm}", memory(width, dst)),
        InsnKind::Atomic(width) => match (insn.imm, memory(width, dst)) {
            (insn::ATOMIC_ADD, place) => format!("lock {place} += r{src}"),
            (insn::ATOMIC_OR, place) => format!("lock {place} |= r{src}"),
            (insn::ATOMIC_AND, place) => format!("lock {place} &= r{src}"),
            (insn::FETCH_ADD, place) => format!("r{src} = fetch_add({place}, r{src})"),
            (insn::EXCHANGE, place) => format!("r{src} = xchg({place}, r{src})"),
            (insn::COMPARE_EXCHANGE, place) => format!("r0 = cmpxchg({place}, r0, r{src})"),
            _ => return None,
        },
        InsnKind::Jump => format!("goto {target}"),
        InsnKind::Branch(compare) => format!("if r{dst} {} {rhs} goto {target}", relation(compare)),
        InsnKind::Call if src == insn::PSEUDO_CALL => format!("call pc{:+}", insn.imm),
        InsnKind::Call => format!("call {:?}", Helper::from_number(insn.imm)?),
        InsnKind::Exit => "exit".to_owned(),
        InsnKind::LoadWide => return None,
    })
}

fn operator(op: BinaryOp) -> &'static str {
    match op {
        BinaryOp::Add => "+",
        BinaryOp::Sub => "-",
        BinaryOp::Mul => "*",
        BinaryOp::Div => "/",
        BinaryOp::Rem => "%",
        BinaryOp::Or => "|",
        BinaryOp::And => "&",
        BinaryOp::Xor => "^",
        BinaryOp::Shl => "<<",
        BinaryOp::Shr => ">>",
        BinaryOp::Sar => "s>>",
    }
}

fn relation(compare: Compare) -> &'static str {
    match compare {
        Compare::Eq => "==",
        Compare::Ne => "!=",
        Compare::Gt => ">",
        Compare::Ge => ">=",
        Compare::Lt => "<",
        Compare::Le => "<=",
        Compare::Sgt => "s>",
        Compare::Sge => "s>=",
        Compare::Slt => "s<",
        Compare::Sle => "s<=",
        Compare::AnyBits => "&",
    }
}
