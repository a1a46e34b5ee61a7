//! C++ names, as the Itanium ABI mangles them. A function's own signature is never read.
//!
//! The parser never steps back, so its time is linear. The crate `cpp_demangle` does, with no
//! limit on its work, so that a crafted name of a few hundred bytes hangs it.

mod expressions;
mod names;
mod parser;
mod print;
mod types;

/// How deep the parser's calls may nest, and the printer's.
const MAX_DEPTH: usize = 192;

/// Compilers write a member of a dependent scope in ways that only the rest of the name tells apart.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Clang,
    Gcc,
}

/// An index of a [`Node`]. Substitutions share nodes, and a node refers only to earlier ones.
type Id = usize;

enum Node<'a> {
    Text(&'a str),
    Number(usize),
    /// One after the other.
    Phrase(Vec<Id>),
    /// With commas between them. A pack of template arguments is one too.
    List(Vec<Id>),
    /// A scope, and a name in it.
    Scoped(Id, Id),
    /// A name, and its ABI tag.
    Tagged(Id, &'a str),
    /// A name, and its list of arguments.
    Template(Id, Id),
    /// A constructor or destructor of a class, and what comes before the class's name.
    Structor(Id, &'a str),
    /// The operator that converts to a type.
    Conversion(Id),
    /// A lambda's list of parameters, and its number.
    Lambda(Id, usize),
    /// A template parameter, by position.
    Parameter(usize),
    /// A type, and a qualifier.
    Qualified(Id, &'a str),
    /// What is pointed or referred to, and the sign: `*`, `&` or `Class::*`.
    Indirect(Id, Id),
    /// The result, the list of parameters, and the qualifiers.
    Function(Id, Id, Id),
    /// The element, and the length.
    Array(Id, Id),
    /// Read, but with no text. A name that needs it stays mangled.
    Unprintable,
}

/// `symbol` begins with `_Z`.
pub(super) fn demangle(symbol: &str) -> Option<String> {
    let rest = symbol.strip_prefix("_Z")?;
    let read_as = |dialect| {
        let mut parser = parser::Parser::new(rest, dialect);
        let name = parser.symbol()?;
        print::print(&parser.nodes, name)
    };
    // They differ only after `sr`.
    read_as(Dialect::Clang).or_else(|| rest.contains("sr").then(|| read_as(Dialect::Gcc))?)
}
