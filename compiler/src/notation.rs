//! Rows and rules as text, in the notation of `readelf --debug-dump=frames-interp`.

use std::fmt::{self, Display, Formatter};

use crate::arch::Arch;
use crate::expression::{Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Row, Rule, Source};

impl Row {
    /// Formats the row as a line of `ehbpf dump --rows`.
    pub fn display(&self, arch: Arch) -> impl Display {
        fmt::from_fn(move |f| {
            write!(f, "{:016x} {:016x} ", self.start, self.end)?;
            self.rule.display(arch).fmt(f)?;
            if self.source != Source::EhFrame {
                write!(f, " source={}", self.source)?;
            }
            Ok(())
        })
    }
}

impl Rule {
    /// Formats the CFA, the return address and the frame pointer, then the rest of the rule. With
    /// `{:#}`, expressions are spelled out.
    pub fn display(&self, arch: Arch) -> impl Display {
        let fp = arch.fp().display(arch);
        fmt::from_fn(move |f| {
            match self {
                Self::Unsupported => write!(f, "cfa=? ra=? {fp}=? rule=unsupported")?,
                Self::Pending => write!(f, "cfa=? ra=? {fp}=? rule=pending")?,
                Self::Outermost => write!(f, "cfa=u ra=u {fp}=u")?,
                Self::FramePointer => write!(f, "cfa={fp}+16 ra=c-8 {fp}=c-16 rule=frame-pointer")?,
                Self::Frame(frame) => columns(f, arch, frame)?,
            }
            // With a link register, `ra=u` alone means that the return address is still in that
            // register, so an outermost frame needs an explicit mark.
            let is_marked = matches!(self, Self::Frame(frame) if frame.outermost);
            if is_marked || self.is_outermost() && arch.link().is_some() {
                f.write_str(" rule=outermost")?;
            } else if matches!(self, Self::Frame(frame) if frame.signal) {
                f.write_str(" rule=signal")?;
            }
            Ok(())
        })
    }
}

fn columns(f: &mut Formatter<'_>, arch: Arch, frame: &Frame) -> fmt::Result {
    match &frame.cfa {
        Cfa::Offset(register, offset) => write!(f, "cfa={}{offset:+}", register.display(arch))?,
        Cfa::Expression(cfa) => expression(f, arch, "cfa=exp", cfa)?,
    }
    let unchanged = &RegisterRule::Undefined;
    let own_column = match frame.return_address {
        RegisterRule::Register(register) if frame.own_column => Some(register),
        _ => None,
    };
    let in_link = arch.link().map(RegisterRule::Register).as_ref() == Some(&frame.return_address);
    let stays = in_link || own_column.is_some();
    column(f, arch, "ra", if stays { unchanged } else { &frame.return_address })?;
    column(f, arch, arch.fp().display(arch), frame.register(arch.fp()).unwrap_or(unchanged))?;
    for (register, rule) in frame.registers.iter().filter(|r| r.0 != arch.fp()) {
        column(f, arch, register.display(arch), rule)?;
    }
    own_column.map_or(Ok(()), |register| write!(f, " link={}", register.display(arch)))
}

fn column(
    f: &mut Formatter<'_>,
    arch: Arch,
    name: impl Display,
    rule: &RegisterRule,
) -> fmt::Result {
    write!(f, " {name}=")?;
    match rule {
        RegisterRule::Undefined => f.write_str("u"),
        RegisterRule::AtCfa(offset) => write!(f, "c{offset:+}"),
        RegisterRule::CfaPlus(offset) => write!(f, "v{offset:+}"),
        RegisterRule::Register(register) => write!(f, "r{}", register.0),
        RegisterRule::At(address) => expression(f, arch, "exp", address),
        RegisterRule::Value(value) => expression(f, arch, "vexp", value),
    }
}

fn expression(f: &mut Formatter<'_>, arch: Arch, label: &str, code: &Expression) -> fmt::Result {
    f.write_str(label)?;
    if f.alternate() {
        write!(f, "({})", code.display(arch))?;
    }
    Ok(())
}

impl Expression {
    /// Formats the expression in postfix notation.
    pub fn display(&self, arch: Arch) -> impl Display {
        let word = |op: &Op| match op {
            Op::Const(value) => value.to_string(),
            Op::Register(register) => register.display(arch).to_string(),
            Op::Load(size) => format!("load{size}"),
            Op::Pick(depth) => format!("pick{depth}"),
            Op::Branch(target) => format!("branch@{target}"),
            Op::Binary(op) => format!("{op:?}").to_lowercase(),
            _ => format!("{op:?}").to_lowercase(),
        };
        self.0.iter().map(word).collect::<Vec<_>>().join(" ")
    }
}

impl Register {
    /// Formats the register's name.
    pub fn display(self, arch: Arch) -> impl Display {
        fmt::from_fn(move |f| match arch.register_name(self) {
            Some(name) => f.write_str(name),
            None => write!(f, "r{}", self.0),
        })
    }
}
