//! The grammar of expressions. Nearly all expressions are in the signature of the function around a
//! lambda, which isn't printed. So most are only skipped, and just literals, addresses and plain
//! operators can be printed.

use super::parser::Parser;
use super::{Dialect, NameNode, NodeId};

/// Returns the sign of the operator with this code, and its number of operands.
pub(super) fn operator(code: &str) -> Option<(&'static str, usize)> {
    #[rustfmt::skip]
    const ALL: [(&str, &str, usize); 50] = [
        ("nw", " new", 3), ("na", " new[]", 3), ("dl", " delete", 1), ("da", " delete[]", 1),
        ("aw", " co_await", 1), ("ps", "+", 1), ("ng", "-", 1), ("ad", "&", 1), ("de", "*", 1),
        ("co", "~", 1), ("nt", "!", 1), ("pp", "++", 1), ("mm", "--", 1), ("pl", "+", 2),
        ("mi", "-", 2), ("ml", "*", 2), ("dv", "/", 2), ("rm", "%", 2), ("an", "&", 2),
        ("or", "|", 2), ("eo", "^", 2), ("aS", "=", 2), ("pL", "+=", 2), ("mI", "-=", 2),
        ("mL", "*=", 2), ("dV", "/=", 2), ("rM", "%=", 2), ("aN", "&=", 2), ("oR", "|=", 2),
        ("eO", "^=", 2), ("ls", "<<", 2), ("rs", ">>", 2), ("lS", "<<=", 2), ("rS", ">>=", 2),
        ("eq", "==", 2), ("ne", "!=", 2), ("lt", "<", 2), ("gt", ">", 2), ("le", "<=", 2),
        ("ge", ">=", 2), ("ss", "<=>", 2), ("aa", "&&", 2), ("oo", "||", 2), ("cm", ",", 2),
        ("pm", "->*", 2), ("pt", "->", 2), ("ds", ".*", 2), ("cl", "()", 2), ("ix", "[]", 2),
        ("qu", "?", 3),
    ];
    ALL.iter().find(|entry| entry.0 == code).map(|&(_, sign, operands)| (sign, operands))
}

impl Parser<'_> {
    pub fn expression(&mut self) -> Option<NodeId> {
        self.nested(|parser| {
            parser.eat("gs");
            match parser.peek() {
                [b'L', ..] => parser.literal(),
                [b'T', ..] => parser.parameter().and_then(|name| parser.with_arguments(name)),
                [b'0'..=b'9', ..] | [b'o' | b'd', b'n', _] => parser.unresolved_name(None),
                [b'u', ..] => {
                    parser.take(1).and(parser.identifier()).and(parser.list("E", Self::argument))
                }
                _ => parser.operation(),
            }
        })
    }

    fn literal(&mut self) -> Option<NodeId> {
        self.expect("L")?;
        if self.eat("_Z") || self.eat("Z") {
            return self.encoding();
        }
        let (code, kind) = (self.peek(), self.type_()?);
        let sign = if self.eat("n") { "-" } else { "" };
        let digits = self.take_while(|&byte| byte != b'E')?;
        self.expect("E")?;
        let value = self.text(digits);
        let value = self.between(sign, value, "");
        Some(match (code, digits) {
            ([b'b', ..], "0") => self.text("false"),
            ([b'b', ..], "1") => self.text("true"),
            ([b'D', b'n', _], _) => self.text("nullptr"),
            ([b'i', ..], _) => value,
            // A floating-point literal is mangled as its bits in hex.
            ([b'f' | b'd' | b'e' | b'g', ..], _) => {
                let parts = vec![self.between("(", kind, ")"), self.between("[", value, "]")];
                self.add(NameNode::Phrase(parts))
            }
            _ => {
                let cast = self.between("(", kind, ")");
                self.add(NameNode::Phrase(vec![cast, value]))
            }
        })
    }

    fn operation(&mut self) -> Option<NodeId> {
        let code = self.take(2)?;
        match code {
            "sr" => return self.member_of_scope(),
            "tl" => {
                let (kind, members) = (self.type_()?, self.list("E", Self::expression)?);
                let members = self.between("{", members, "}");
                return Some(self.add(NameNode::Phrase(vec![kind, members])));
            }
            "di" => self.identifier().and(self.expression()).map(drop),
            "fL" if self.peek()[0].is_ascii_digit() => {
                self.digits().and(self.expect("p")).and(self.function_parameter())
            }
            "fp" => self.function_parameter(),
            "fl" | "fr" => self.take(2).and(self.expression()).map(drop),
            "fL" | "fR" => self.take(2).and(self.expression()).and(self.expression()).map(drop),
            "cl" | "il" => self.list("E", Self::expression).map(drop),
            "sP" => self.list("E", Self::argument).map(drop),
            "cv" => self.type_().and_then(|_| match self.eat("_") {
                true => self.list("E", Self::expression).map(drop),
                false => self.expression().map(drop),
            }),
            "nw" | "na" => {
                self.list("_", Self::expression).and(self.type_()).map(|_| self.eat("pi"))?;
                self.list("E", Self::expression).map(drop)
            }
            "dc" | "sc" | "cc" | "rc" => self.type_().and(self.expression()).map(drop),
            "ti" | "st" | "at" => self.type_().map(drop),
            "te" | "sz" | "az" | "nx" | "sp" | "sZ" | "tw" => self.expression().map(drop),
            "dt" | "dx" | "ix" => self.expression().and(self.expression()).map(drop),
            "tr" => Some(()),
            _ => return self.plain_operation(code),
        }?;
        Some(self.add(NameNode::Unprintable))
    }

    fn plain_operation(&mut self, code: &str) -> Option<NodeId> {
        let (sign, count) = operator(code)?;
        // An underscore marks `++` and `--` as prefix operators.
        self.eat("_");
        let operands: Option<Vec<NodeId>> = (0..count).map(|_| self.expression()).collect();
        let node = match operands?[..] {
            [only] => return Some(self.between(sign, only, "")),
            [left, right] => {
                let [left, right] = [left, right].map(|side| self.between("(", side, ")"));
                NameNode::Phrase(vec![left, self.text(sign), right])
            }
            _ => NameNode::Unprintable,
        };
        Some(self.add(node))
    }

    fn function_parameter(&mut self) -> Option<()> {
        self.take_while(|byte| b"rVK".contains(byte))?;
        if self.eat("T") { Some(()) } else { self.position(10).map(drop) }
    }

    /// Parses a member of a dependent scope, which follows the code `sr`. gcc writes a type and a
    /// name. clang may instead write several names up to an `E`, and then one more.
    fn member_of_scope(&mut self) -> Option<NodeId> {
        let mut scope = None;
        self.has_used_dialect |= self.peek()[0].is_ascii_digit();
        if self.dialect == Dialect::Clang && self.peek()[0].is_ascii_digit() {
            while !self.eat("E") {
                scope = Some(self.unresolved_name(scope)?);
            }
        } else if self.dialect == Dialect::Clang && self.may_be_qualified_parameter() {
            // Both compilers write `T::a::b` as `srNT_1aE1b`, but only gcc counts `T::a`.
            scope = Some(self.nested(|parser| parser.qualified_name(Self::doubt_latest))?);
            self.substitutions.extend(scope);
            self.doubt_latest();
        } else {
            scope = Some(self.type_()?);
        }
        self.unresolved_name(scope)
    }

    /// Returns whether a nested name follows that may begin with a template parameter or `decltype`.
    fn may_be_qualified_parameter(&self) -> bool {
        matches!(self.peek(), [b'N', b'T' | b'D', _] | [b'N', b'S', b'_' | b'0'..=b'9' | b'A'..=b'Z'])
    }

    fn unresolved_name(&mut self, scope: Option<NodeId>) -> Option<NodeId> {
        if self.eat("dn") && !self.peek()[0].is_ascii_digit() {
            return self.type_();
        }
        self.eat("on");
        let name = self.name_in(scope)?;
        self.with_arguments(name)
    }
}
