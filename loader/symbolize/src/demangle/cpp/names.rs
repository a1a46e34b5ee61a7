//! The grammar of names.

use super::parser::Parser;
use super::{NameNode, NodeId};

/// The special names that are followed by a type: each one's code, and the words to print before
/// the type.
const OF_A_TYPE: [(&str, &str); 4] = [
    ("TV", "vtable for "),
    ("TT", "VTT for "),
    ("TI", "typeinfo for "),
    ("TS", "typeinfo name for "),
];
const OF_A_NAME: [(&str, &str); 6] = [
    ("TH", "TLS init function for "),
    ("TW", "TLS wrapper function for "),
    ("GV", "guard variable for "),
    ("GR", "reference temporary for "),
    ("GTt", "transaction clone for "),
    ("GTn", "non-transaction clone for "),
];
const OF_STREAMS: &str = "char, std::char_traits<char>";
/// The standard abbreviations: each one's code, its name in `std`, and, if that name is an alias,
/// the template and the arguments that it stands for.
const STANDARD: [(&str, &str, Option<[&str; 2]>); 6] = [
    ("Sa", "allocator", None),
    ("Sb", "basic_string", None),
    ("Ss", "string", Some(["basic_string", "char, std::char_traits<char>, std::allocator<char>"])),
    ("Si", "istream", Some(["basic_istream", OF_STREAMS])),
    ("So", "ostream", Some(["basic_ostream", OF_STREAMS])),
    ("Sd", "iostream", Some(["basic_iostream", OF_STREAMS])),
];

impl Parser<'_> {
    /// Parses what follows `_Z`, up to the signature.
    pub fn symbol(&mut self) -> Option<NodeId> {
        let (words, subject) = if let [b'T', b'h' | b'v' | b'c', _] = self.peek() {
            (self.thunk()?, self.name()?)
        } else if let Some((_, words)) = OF_A_TYPE.iter().find(|(code, _)| self.eat(code)) {
            (*words, self.type_()?)
        } else if let Some((_, words)) = OF_A_NAME.iter().find(|(code, _)| self.eat(code)) {
            (*words, self.name()?)
        } else if self.eat("TC") {
            let whole = self.type_()?;
            self.digits().and(self.expect("_"))?;
            let parts = vec![self.type_()?, self.text("-in-"), whole];
            ("construction vtable for ", self.add(NameNode::Phrase(parts)))
        } else {
            return self.name();
        };
        Some(self.between(words, subject, ""))
    }

    /// Skips a thunk's offsets, each `hN_` or `vN_N_`, and returns the kind of thunk in c++filt's
    /// words.
    fn thunk(&mut self) -> Option<&'static str> {
        let (kind, offsets) = match self.take(1).map(|_| self.peek()[0])? {
            b'h' => ("non-virtual thunk to ", 1),
            b'v' => ("virtual thunk to ", 1),
            _ => self.take(1).map(|_| ("covariant return thunk to ", 2))?,
        };
        for _ in 0..offsets {
            let numbers = if self.take(1)? == "v" { 2 } else { 1 };
            for _ in 0..numbers {
                self.eat("n");
                self.digits().and(self.expect("_"))?;
            }
        }
        Some(kind)
    }

    /// Skips the signature that follows a symbol's name. Returns whether that reaches the symbol's
    /// end, or a suffix such as `.cold`.
    pub fn skip_signature(&mut self) -> bool {
        while !matches!(self.peek()[0], 0 | b'.') {
            if self.type_or_constraint().is_none() {
                return false;
            }
        }
        true
    }

    /// Parses a function or variable inside another name, including its closing `E`. Returns only
    /// its name.
    pub fn encoding(&mut self) -> Option<NodeId> {
        self.within(false, |parser| {
            let name = parser.symbol()?;
            if parser.eat("Ua9enable_ifI") {
                parser.list("E", Self::argument)?;
            }
            parser.list("E", Self::type_or_constraint)?;
            Some(name)
        })
    }

    pub fn name(&mut self) -> Option<NodeId> {
        self.nested(|parser| match parser.peek() {
            [b'N', ..] => parser.nested_name(),
            [b'Z', ..] => parser.local_name(),
            [b'S', second, _] if second != b't' => {
                let template = parser.substitution()?;
                parser.with_arguments(template)
            }
            _ => {
                let scope = parser.eat("St").then(|| parser.text("std"));
                let name = parser.name_in(scope)?;
                parser.substitutions.extend(parser.rest.starts_with('I').then_some(name));
                parser.with_arguments(name)
            }
        })
    }

    fn nested_name(&mut self) -> Option<NodeId> {
        self.qualified_name(|_| {})
    }

    /// Parses `N...E`. Calls `on_prefix` after it adds each prefix but the first as a substitution.
    pub fn qualified_name(&mut self, on_prefix: fn(&mut Self)) -> Option<NodeId> {
        self.expect("N")?;
        self.take_while(|byte| b"rVKROH".contains(byte))?;
        let mut scope = None;
        while !self.eat("E") {
            let (is_first, is_substitution) = (scope.is_none(), self.rest.starts_with('S'));
            scope = Some(match (self.peek(), scope) {
                ([b'S', b't', _], None) => self.take(2).map(|_| self.text("std"))?,
                ([b'S', ..], None) => self.substitution()?,
                ([b'T', ..], None) => self.parameter()?,
                ([b'D', b't' | b'T', _], None) => self.decltype()?,
                ([b'I', ..], Some(template)) => self.with_arguments(template)?,
                _ => self.name_in(scope)?,
            });
            if !is_substitution && self.peek()[0] != b'E' {
                self.substitutions.extend(scope);
                if !is_first {
                    on_prefix(self);
                }
            }
            // An `M` marks the variable whose initializer contains a lambda. clang 14 counts that as
            // a substitution, and gcc 12 doesn't.
            if self.eat("M") && !is_substitution {
                self.doubt_latest();
            }
        }
        scope
    }

    fn local_name(&mut self) -> Option<NodeId> {
        self.expect("Z")?;
        let mut scope = self.encoding()?;
        if let [b'd', b'_' | b'0'..=b'9', _] = self.peek() {
            self.take(1)?;
            let argument = self.numbered("{default arg#")?;
            scope = self.add(NameNode::Scoped(scope, argument));
        }
        let name = match self.peek() {
            [b's', second, _] if second != b's' => {
                self.take(1).map(|_| self.text("string literal"))?
            }
            _ => self.name()?,
        };
        self.discriminator();
        Some(self.add(NameNode::Scoped(scope, name)))
    }

    fn discriminator(&mut self) -> Option<()> {
        match self.peek() {
            [b'_', b'0'..=b'9', _] => self.take(2).map(drop),
            [b'_', b'_', b'0'..=b'9'] => self.take(2).and(self.digits()).and(self.expect("_")),
            _ => None,
        }
    }

    fn numbered(&mut self, words: &'static str) -> Option<NodeId> {
        let number = NameNode::Number(self.position(10)? + 1);
        let number = self.add(number);
        Some(self.between(words, number, "}"))
    }

    /// Parses one component of a name in `scope`, with its ABI tags.
    pub fn name_in(&mut self, scope: Option<NodeId>) -> Option<NodeId> {
        // The name of a C++20 module is skipped, and not printed.
        while self.eat("W") {
            self.eat("P");
            let module = self.identifier().map(|_| self.add(NameNode::Unprintable))?;
            self.substitutions.push(module);
        }
        self.eat("F");
        let is_internal = self.eat("L");
        let mut name = match self.peek() {
            [b'0'..=b'9', ..] => match self.identifier()? {
                name if name.starts_with("_GLOBAL__N") => self.text("(anonymous namespace)"),
                name => self.text(name),
            },
            [b'C', b'I', _] => {
                self.take(3).and(self.type_())?;
                self.add(NameNode::Structor(scope?, ""))
            }
            [kind @ (b'C' | b'D'), b'0'..=b'5', _] => {
                self.take(2)?;
                self.add(NameNode::Structor(scope?, if kind == b'D' { "~" } else { "" }))
            }
            [b'U', b't', _] => self.take(2).and(self.numbered("{unnamed type#"))?,
            [b'U', b'l', _] => {
                self.take(2)?;
                let parameters = self.list("E", Self::type_or_constraint)?;
                let lambda = NameNode::Lambda(parameters, self.position(10)? + 1);
                self.add(lambda)
            }
            _ => self.operator_name()?,
        };
        if is_internal {
            self.discriminator();
        }
        while self.eat("B") {
            let tagged = NameNode::Tagged(name, self.identifier()?);
            name = self.add(tagged);
        }
        Some(scope.map_or(name, |scope| self.add(NameNode::Scoped(scope, name))))
    }

    fn operator_name(&mut self) -> Option<NodeId> {
        let (words, name) = match self.take(2)? {
            "cv" => {
                let target = self.within(true, Self::type_)?;
                return Some(self.add(NameNode::Conversion(target)));
            }
            "li" => ("operator\"\" ", self.identifier()?),
            code => ("operator", super::expressions::operator(code)?.0),
        };
        let name = self.text(name);
        Some(self.between(words, name, ""))
    }

    pub fn substitution(&mut self) -> Option<NodeId> {
        if let Some(&(_, name, in_full)) = STANDARD.iter().find(|(code, ..)| self.eat(code)) {
            let is_of_structor = matches!(self.peek(), [b'C' | b'D', b'0'..=b'5', _]);
            let name = match in_full.filter(|_| is_of_structor) {
                Some([name, arguments]) => {
                    NameNode::Template(self.text(name), self.text(arguments))
                }
                None => NameNode::Text(name),
            };
            let name = NameNode::Scoped(self.text("std"), self.add(name));
            return Some(self.add(name));
        }
        self.expect("S")?;
        let position = self.position(36)?;
        self.back_reference(position)
    }

    pub fn parameter(&mut self) -> Option<NodeId> {
        self.expect("T")?;
        if self.eat("L") {
            self.position(10)?;
        }
        let parameter = NameNode::Parameter(self.position(10)?);
        Some(self.add(parameter))
    }

    /// Parses any template arguments that follow, and applies them to `name`.
    pub fn with_arguments(&mut self, name: NodeId) -> Option<NodeId> {
        if !self.eat("I") {
            return Some(name);
        }
        let arguments = self.within(false, |parser| parser.list("E", Self::argument))?;
        Some(self.add(NameNode::Template(name, arguments)))
    }

    pub fn argument(&mut self) -> Option<NodeId> {
        self.nested(|parser| match parser.peek()[0] {
            b'L' => parser.expression(),
            b'X' => parser.take(1).and(parser.expression()).filter(|_| parser.eat("E")),
            b'J' | b'I' => parser.take(1).and(parser.list("E", Self::argument)),
            _ => parser.type_or_constraint(),
        })
    }
}
