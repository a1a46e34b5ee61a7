//! Demangles C++ names, as the Itanium ABI mangles them. A function's own signature is not printed.
//!
//! The parser never backtracks, so it takes linear time. The `cpp_demangle` crate backtracks with
//! no limit on its work, so a crafted name of a few hundred bytes hangs it.

mod expressions;
mod names;
mod parser;
mod print;
mod types;

/// The limit on recursion, in the parser and in the printer.
const MAX_DEPTH: usize = 192;

/// The compiler whose mangling is assumed. clang and gcc mangle a member of a dependent scope
/// differently, and only a failure to parse the rest of the name tells the two apart.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Clang,
    Gcc,
}

/// An index of a [`NameNode`]. Substitutions share nodes, and a node refers only to earlier ones.
type NodeId = usize;

enum NameNode<'a> {
    Text(&'a str),
    Number(usize),
    /// Nodes that are printed one after the other.
    Phrase(Vec<NodeId>),
    /// Nodes that are printed with commas between them. A pack of template arguments is such a list
    /// too.
    List(Vec<NodeId>),
    /// A scope, and a name in it.
    Scoped(NodeId, NodeId),
    /// A name, and its ABI tag.
    Tagged(NodeId, &'a str),
    /// A name, and its list of arguments.
    Template(NodeId, NodeId),
    /// A constructor or destructor: its class, and the prefix to print before the class's name.
    Structor(NodeId, &'a str),
    /// The operator that converts to a type.
    Conversion(NodeId),
    /// A lambda's list of parameters, and its number.
    Lambda(NodeId, usize),
    /// A template parameter, by position.
    Parameter(usize),
    /// A type, and a qualifier.
    Qualified(NodeId, &'a str),
    /// What is pointed or referred to, and the sign: `*`, `&` or `Class::*`.
    Indirect(NodeId, NodeId),
    /// A function type: its result, its list of parameters, and its qualifiers.
    Function(NodeId, NodeId, NodeId),
    /// An array type: its element type, and its length.
    Array(NodeId, NodeId),
    /// Something that is parsed but can't be printed. A name that would show it stays mangled.
    Unprintable,
}

/// Demangles a symbol that begins with `_Z`.
pub(super) fn demangle(symbol: &str) -> Option<String> {
    let rest = symbol.strip_prefix("_Z")?;
    let read_as = |dialect| {
        let mut parser = parser::Parser::new(rest, dialect);
        (parser.symbol(), parser)
    };
    let (by_clang, mut clang) = read_as(Dialect::Clang);
    if !clang.has_used_dialect {
        return print::print(&clang.nodes, by_clang?);
    }
    // The wrong dialect may parse too, but it ends the name in the wrong place, where no signature
    // follows.
    let (by_gcc, mut gcc) = read_as(Dialect::Gcc);
    let by_clang = by_clang.filter(|_| by_gcc.is_none() || clang.skip_signature());
    match (by_clang, by_gcc.filter(|_| gcc.skip_signature())) {
        (Some(name), None) => print::print(&clang.nodes, name),
        (None, Some(name)) => print::print(&gcc.nodes, name),
        (by_clang, by_gcc) => {
            let text = print::print(&clang.nodes, by_clang?)?;
            (print::print(&gcc.nodes, by_gcc?)? == text).then_some(text)
        }
    }
}
