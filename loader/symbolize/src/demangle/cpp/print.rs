//! Prints a parsed name.

use ehbpf_elf::limits::MAX_NAME_BYTES;

use super::{MAX_DEPTH, NameNode, NodeId};

/// The most nodes that are visited. Shared nodes let a short symbol stand for an exponentially
/// large tree, and since the tree may print as nothing, a limit on the output is not enough.
const MAX_STEPS: usize = 4 * MAX_NAME_BYTES;

pub(super) fn print(nodes: &[NameNode], name: NodeId) -> Option<String> {
    let text = String::with_capacity(128);
    let mut printer = Printer { nodes, text, arguments: None, depth: 0, steps: 0 };
    printer.whole(name)?;
    Some(printer.text)
}

struct Printer<'a> {
    nodes: &'a [NameNode<'a>],
    text: String,
    /// The arguments that template parameters stand for in a conversion operator. In a lambda,
    /// parameters print as `auto`.
    arguments: Option<&'a [NodeId]>,
    depth: usize,
    steps: usize,
}

impl<'a> Printer<'a> {
    fn node(&mut self, id: NodeId) -> Option<&'a NameNode<'a>> {
        self.steps += 1;
        (self.steps < MAX_STEPS && self.depth < MAX_DEPTH).then(|| &self.nodes[id])
    }

    fn put(&mut self, text: &str) -> Option<()> {
        (self.text.len() + text.len() <= MAX_NAME_BYTES).then(|| self.text.push_str(text))
    }

    fn whole(&mut self, id: NodeId) -> Option<()> {
        self.left(id)?;
        self.right(id)
    }

    /// Prints a node, except for the part of a function or array type that follows the declarator.
    fn left(&mut self, id: NodeId) -> Option<()> {
        self.depth += 1;
        match *self.node(id)? {
            NameNode::Text(text) => self.put(text)?,
            NameNode::Number(number) => self.put(&number.to_string())?,
            NameNode::Phrase(ref parts) => parts.iter().try_for_each(|&part| self.whole(part))?,
            NameNode::List(ref items) => self.list(items)?,
            NameNode::Scoped(scope, name) => {
                self.followed_by(scope, "::").and_then(|()| self.whole(name))?
            }
            NameNode::Tagged(name, tag) => self.followed_by(name, &format!("[abi:{tag}]"))?,
            NameNode::Template(name, arguments) => self.template(name, arguments)?,
            NameNode::Structor(class, sign) => {
                let name = self.last_component(class)?;
                self.put(sign).and_then(|()| self.whole(name))?
            }
            NameNode::Conversion(target) => {
                self.put("operator ").and_then(|()| self.whole(target))?
            }
            NameNode::Lambda(parameters, number) => {
                let outer = self.arguments.take();
                self.put("{lambda")?;
                self.parameters(parameters)?;
                self.arguments = outer;
                self.put(&format!("#{number}}}"))?
            }
            NameNode::Parameter(position) => match self.arguments.take() {
                Some(arguments) => {
                    let argument = *arguments.get(position)?;
                    // These types would have to be merged with the declarator around the parameter.
                    match *self.unqualified(argument)? {
                        NameNode::List(_) | NameNode::Function(..) | NameNode::Array(..) => {
                            return None;
                        }
                        NameNode::Indirect(_, sign)
                            if matches!(self.nodes[sign], NameNode::Text("&" | "&&")) =>
                        {
                            return None;
                        }
                        _ => self.whole(argument)?,
                    }
                    self.arguments = Some(arguments);
                }
                None => self.put(&format!("auto:{}", position + 1))?,
            },
            NameNode::Qualified(inner, word) => {
                self.left(inner)?;
                self.put(" ").and_then(|()| self.put(word))?
            }
            NameNode::Indirect(target, sign) => {
                self.left(target)?;
                let is_of_member = !matches!(self.nodes[sign], NameNode::Text(_));
                match self.unqualified(target)? {
                    NameNode::Function(..) => self.put("(")?,
                    NameNode::Array(..) => self.put(" (")?,
                    _ if is_of_member => self.put(" ")?,
                    _ => {}
                }
                self.whole(sign)?
            }
            NameNode::Function(result, ..) => self.left(result).and_then(|()| self.put(" "))?,
            NameNode::Array(element, _) => self.left(element)?,
            NameNode::Unprintable => return None,
        }
        self.depth -= 1;
        Some(())
    }

    /// Prints the part of a node that [`Self::left`] leaves out.
    fn right(&mut self, id: NodeId) -> Option<()> {
        self.depth += 1;
        match *self.node(id)? {
            NameNode::Qualified(inner, _) => self.right(inner)?,
            NameNode::Indirect(target, _) => {
                if let NameNode::Function(..) | NameNode::Array(..) = self.unqualified(target)? {
                    self.put(")")?;
                }
                self.right(target)?
            }
            NameNode::Function(result, parameters, qualifiers) => {
                self.parameters(parameters)?;
                self.whole(qualifiers)?;
                self.right(result)?
            }
            NameNode::Array(element, length) => {
                self.put(if self.text.ends_with(']') { "[" } else { " [" })?;
                self.followed_by(length, "]")?;
                self.right(element)?
            }
            _ => {}
        }
        self.depth -= 1;
        Some(())
    }

    fn followed_by(&mut self, id: NodeId, after: &str) -> Option<()> {
        self.whole(id)?;
        self.put(after)
    }

    /// Prints the items with commas between them. An empty pack gets no comma.
    fn list(&mut self, items: &[NodeId]) -> Option<()> {
        let start = self.text.len();
        for &item in items {
            let before = self.text.len();
            self.put(if before > start { ", " } else { "" })?;
            let after_comma = self.text.len();
            self.whole(item)?;
            if self.text.len() == after_comma {
                self.text.truncate(before);
            }
        }
        Some(())
    }

    fn parameters(&mut self, list: NodeId) -> Option<()> {
        self.put("(")?;
        let start = self.text.len();
        self.whole(list)?;
        if self.text[start..] == *"void" {
            self.text.truncate(start);
        }
        self.put(")")
    }

    fn template(&mut self, name: NodeId, arguments: NodeId) -> Option<()> {
        let (outer, last) = (self.arguments, self.last_component(name)?);
        if let (NameNode::Conversion(_), NameNode::List(items)) =
            (&self.nodes[last], &self.nodes[arguments])
        {
            self.arguments = Some(items);
        }
        self.whole(name)?;
        self.arguments = outer;
        self.put(if self.text.ends_with('<') { " <" } else { "<" })?;
        self.whole(arguments)?;
        self.put(if self.text.ends_with('>') { " >" } else { ">" })
    }

    fn last_component(&mut self, mut id: NodeId) -> Option<NodeId> {
        while let NameNode::Scoped(_, inner)
        | NameNode::Tagged(inner, _)
        | NameNode::Template(inner, _) = *self.node(id)?
        {
            id = inner;
        }
        Some(id)
    }

    fn unqualified(&mut self, mut id: NodeId) -> Option<&'a NameNode<'a>> {
        while let NameNode::Qualified(inner, _) = *self.node(id)? {
            id = inner;
        }
        Some(&self.nodes[id])
    }
}
