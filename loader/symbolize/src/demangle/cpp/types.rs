//! The grammar of types.

use super::parser::Parser;
use super::{NameNode, NodeId};

fn built_in(code: &[u8]) -> Option<&'static str> {
    Some(match code {
        b"v" => "void",
        b"w" => "wchar_t",
        b"b" => "bool",
        b"c" => "char",
        b"a" => "signed char",
        b"h" => "unsigned char",
        b"s" => "short",
        b"t" => "unsigned short",
        b"i" => "int",
        b"j" => "unsigned int",
        b"l" => "long",
        b"m" => "unsigned long",
        b"x" => "long long",
        b"y" => "unsigned long long",
        b"n" => "__int128",
        b"o" => "unsigned __int128",
        b"f" => "float",
        b"d" => "double",
        b"e" => "long double",
        b"g" => "__float128",
        b"z" => "...",
        b"Dd" => "decimal64",
        b"De" => "decimal128",
        b"Df" => "decimal32",
        b"Dh" => "half",
        b"Di" => "char32_t",
        b"Ds" => "char16_t",
        b"Du" => "char8_t",
        b"Da" => "auto",
        b"Dc" => "decltype(auto)",
        b"Dn" => "std::nullptr_t",
        _ => return None,
    })
}

impl<'a> Parser<'a> {
    pub fn type_(&mut self) -> Option<NodeId> {
        let next = self.peek();
        let length = if next[0] == b'D' { 2 } else { 1 };
        if let Some(name) = built_in(&next[..length]) {
            return self.take(length).map(|_| self.text(name));
        }
        let node = match next {
            [b'D', b'F', _] => return self.sized_float(),
            [b'S', second, _] if second != b't' => {
                let known = self.substitution()?;
                if !self.rest.starts_with('I') {
                    return Some(known);
                }
                self.with_arguments(known)?
            }
            _ => self.nested(Self::new_type)?,
        };
        self.substitutions.push(node);
        Some(node)
    }

    /// Parses a type. A C++20 constraint or declaration of a template parameter is parsed as an
    /// empty list.
    pub fn type_or_constraint(&mut self) -> Option<NodeId> {
        match self.peek() {
            [b'Q', ..] => self.take(1).and(self.expression())?,
            [b'T', b'y' | b'p', _] => self.take(2).map(|_| 0)?,
            [b'T', b'n', _] => self.take(2).and(self.type_())?,
            [b'T', b'k', _] => self.take(2).and(self.name())?,
            [b'T', b't', _] => self.take(2).and(self.list("E", Self::argument))?,
            _ => return self.type_(),
        };
        Some(self.add(NameNode::List(Vec::new())))
    }

    /// Parses a type that a later substitution may refer to.
    fn new_type(&mut self) -> Option<NodeId> {
        let node = match self.peek() {
            [b'r' | b'V' | b'K' | b'F', ..] | [b'D', b'o' | b'O' | b'w' | b'x', _] => {
                return self.qualified_type();
            }
            [b'P', ..] => self.indirect("*")?,
            [b'R', ..] => self.indirect("&")?,
            [b'O', ..] => self.indirect("&&")?,
            [b'C', ..] => NameNode::Qualified(self.take(1).and(self.type_())?, "_Complex"),
            [b'G', ..] => NameNode::Qualified(self.take(1).and(self.type_())?, "_Imaginary"),
            [b'M', ..] => {
                let class = self.take(1).and(self.type_())?;
                NameNode::Indirect(self.type_()?, self.between("", class, "::*"))
            }
            [b'A', ..] => {
                let length = self.take(1).and(self.length())?;
                NameNode::Array(self.type_()?, length)
            }
            [b'D', b'v', _] => {
                self.take(2).map(|_| self.eat("_"))?;
                let length = self.length()?;
                NameNode::Phrase(vec![self.type_()?, self.between(" __vector(", length, ")")])
            }
            [b'D', b'p', _] => {
                NameNode::Phrase(vec![self.take(2).and(self.type_())?, self.text("...")])
            }
            [b'D', b't' | b'T', _] => return self.decltype(),
            [b'T', b's' | b'u' | b'e', _] => return self.take(2).and(self.name()),
            [b'T', ..] => {
                let parameter = self.parameter()?;
                if self.is_in_conversion || !self.rest.starts_with('I') {
                    return Some(parameter);
                }
                self.substitutions.push(parameter);
                return self.with_arguments(parameter);
            }
            [b'u', ..] => {
                let name = self.take(1).and(self.identifier()).map(|name| self.text(name))?;
                return self.with_arguments(name);
            }
            [b'U', b'0'..=b'9', _] => {
                let qualifier = self.take(1).and(self.identifier())?;
                NameNode::Qualified(self.type_()?, qualifier)
            }
            _ => return self.name(),
        };
        Some(self.add(node))
    }

    fn sized_float(&mut self) -> Option<NodeId> {
        let bits = self.take(2).and(self.digits()).map(|bits| self.text(bits))?;
        Some(match self.take(1)? {
            "b" => self.text("std::bfloat16_t"),
            "x" => self.between("_Float", bits, "x"),
            _ => self.between("_Float", bits, ""),
        })
    }

    fn indirect(&mut self, sign: &'a str) -> Option<NameNode<'a>> {
        Some(NameNode::Indirect(self.take(1).and(self.type_())?, self.text(sign)))
    }

    /// Parses the length of an array or a vector.
    fn length(&mut self) -> Option<NodeId> {
        let length = match self.peek()[0] {
            b'0'..=b'9' | b'_' => self.digits().map(|digits| self.text(digits))?,
            _ => self.expression()?,
        };
        self.eat("_").then_some(length)
    }

    pub fn decltype(&mut self) -> Option<NodeId> {
        let operand = self.take(2).and(self.expression())?;
        self.eat("E").then(|| self.between("decltype (", operand, ")"))
    }

    /// Parses a type with qualifiers. Those of a function are a part of its type, and don't add a
    /// second substitution.
    fn qualified_type(&mut self) -> Option<NodeId> {
        let all = [("r", "restrict"), ("V", "volatile"), ("K", "const")];
        let mut words =
            Vec::from_iter(all.iter().filter(|(code, _)| self.eat(code)).map(|it| it.1));
        words.reverse();
        if !matches!(self.peek(), [b'F', ..] | [b'D', b'o' | b'O' | b'w' | b'x', _]) {
            let inner = self.type_()?;
            return Some(
                words.iter().fold(inner, |inner, word| self.add(NameNode::Qualified(inner, word))),
            );
        }
        if self.eat("DO") {
            self.expression().and(self.expect("E"))?;
        } else if self.eat("Dw") {
            self.list("E", Self::type_)?;
        }
        let never_throws = self.eat("Do");
        self.eat("Dx");
        self.expect("F").map(|()| self.eat("Y"))?;
        let (result, mut parameters) = (self.type_()?, Vec::new());
        while !self.eat("E") {
            match self.peek() {
                [b'R', b'E', _] => words.extend(self.take(1).and(Some("&"))),
                [b'O', b'E', _] => words.extend(self.take(1).and(Some("&&"))),
                _ => parameters.push(self.type_()?),
            }
        }
        words.extend(never_throws.then_some("noexcept"));
        let nothing = self.text("");
        let qualifiers =
            words.iter().fold(nothing, |all, word| self.add(NameNode::Qualified(all, word)));
        let parameters = self.add(NameNode::List(parameters));
        Some(self.add(NameNode::Function(result, parameters, qualifiers)))
    }
}
