//! Rows and rules: what every source of unwind information is reduced to.

use std::fmt;

use crate::arch::Arch;
use crate::expression::Expression;

/// A register, by its DWARF number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Register(pub u8);

/// A range of code with one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The first ELF address of the range.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// How to find the caller from here.
    pub rule: Rule,
    /// Where the rule came from.
    pub source: Source,
}

/// Where a row came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// The file's `.eh_frame`.
    EhFrame,
    /// `.debug_frame`, in the file or in its debug file.
    DebugFrame,
    /// Go's `.gopclntab`.
    Go,
    /// Inferred from the machine code.
    Code,
}

impl Source {
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::EhFrame, Self::DebugFrame, Self::Go, Self::Code];
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EhFrame => "eh_frame",
            Self::DebugFrame => "debug_frame",
            Self::Go => "gopclntab",
            Self::Code => "code",
        })
    }
}

/// How to get from a frame to its caller.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// There is CFI, but it can't be used.
    Unsupported,
    /// There is no caller: the stack is whole.
    Outermost,
    /// Follow the frame pointer if it looks like one, as in JIT code.
    FramePointer,
    /// Compute the caller's registers.
    Frame(Frame),
    /// The code will be analysed when a stack reaches it. No stored artifact has this rule.
    #[doc(hidden)]
    Pending,
}

impl Rule {
    /// Whether the rule says that there is no caller.
    pub fn is_outermost(&self) -> bool {
        match self {
            Self::Frame(frame) => {
                frame.outermost || frame.return_address == RegisterRule::Undefined
            }
            other => *other == Self::Outermost,
        }
    }

    /// Returns the total number of operations in the rule's expressions.
    pub(crate) fn operations(&self) -> usize {
        let Self::Frame(frame) = self else { return 0 };
        let len = |rule: &RegisterRule| match rule {
            RegisterRule::At(expression) | RegisterRule::Value(expression) => expression.0.len(),
            _ => 0,
        };
        let cfa = match &frame.cfa {
            Cfa::Expression(expression) => expression.0.len(),
            Cfa::Offset(..) => 0,
        };
        cfa + len(&frame.return_address) + frame.registers.iter().map(|r| len(&r.1)).sum::<usize>()
    }
}

/// How to compute the caller's registers. Every rule in it reads the current frame's values, never
/// another rule's result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The canonical frame address. It is the caller's stack pointer, unless `registers` says
    /// otherwise.
    pub cfa: Cfa,
    /// The rule for the caller's pc, from which any pointer authentication code is then stripped.
    /// If it is undefined, this is the outermost frame.
    pub return_address: RegisterRule,
    /// The rules for other registers, sorted by register. An unlisted register keeps its value,
    /// except for the link register.
    pub registers: Vec<(Register, RegisterRule)>,
    /// The caller was interrupted: its pc is not a return address.
    pub signal: bool,
    /// The caller's stack pointer may be anywhere, as in a signal frame. Otherwise it must increase,
    /// or fall far enough to be on another stack.
    pub switches_stack: bool,
    /// The machine code shows that there is no caller, whatever the other fields say.
    pub outermost: bool,
    /// The register that holds the return address is the CIE's return address column. This affects
    /// only how the rule is printed.
    pub(crate) own_column: bool,
}

impl Frame {
    /// Creates a frame that saves no register.
    #[doc(hidden)]
    pub fn new(cfa: Cfa, return_address: RegisterRule) -> Self {
        Self {
            cfa,
            return_address,
            registers: Vec::new(),
            signal: false,
            switches_stack: false,
            outermost: false,
            own_column: false,
        }
    }

    /// Returns the frame at a function's first instruction.
    #[doc(hidden)]
    pub fn at_entry(arch: Arch) -> Self {
        match arch.link() {
            Some(link) => Self::new(Cfa::Offset(arch.sp(), 0), RegisterRule::Register(link)),
            None => Self::new(Cfa::Offset(arch.sp(), 8), RegisterRule::AtCfa(-8)),
        }
    }

    /// Sets the rule for one register.
    #[doc(hidden)]
    #[must_use]
    pub fn with(mut self, register: Register, rule: RegisterRule) -> Self {
        match self.registers.binary_search_by_key(&register, |r| r.0) {
            Ok(at) => self.registers[at].1 = rule,
            Err(at) => self.registers.insert(at, (register, rule)),
        }
        self
    }

    /// The rule for one register, if it has one.
    pub fn register(&self, register: Register) -> Option<&RegisterRule> {
        let (_, rule) = self.registers.iter().find(|r| r.0 == register)?;
        Some(rule)
    }
}

/// How to compute the canonical frame address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cfa {
    /// `register + offset`
    Offset(Register, i64),
    /// The value of the expression.
    Expression(Expression),
}

/// How to compute the value that a register has in the caller.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RegisterRule {
    /// The value is lost.
    Undefined,
    /// `*(cfa + offset)`
    AtCfa(i64),
    /// `cfa + offset`
    CfaPlus(i64),
    /// The value of another register.
    Register(Register),
    /// `*expression`
    At(Expression),
    /// The value of the expression.
    Value(Expression),
}
