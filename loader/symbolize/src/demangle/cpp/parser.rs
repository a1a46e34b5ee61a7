//! The parser's state, and its tokens.

use super::{Dialect, MAX_DEPTH, NameNode, NodeId};

pub(super) struct Parser<'a> {
    pub rest: &'a str,
    pub dialect: Dialect,
    pub nodes: Vec<NameNode<'a>>,
    /// What `S_`, `S0_` and so on stand for.
    pub substitutions: Vec<NodeId>,
    /// The index of the first of `substitutions` that only some compilers count. A back reference to
    /// it, or to a later one, has more than one meaning.
    pub first_doubtful: Option<usize>,
    /// Whether the parser has met syntax that depends on `dialect`.
    pub has_used_dialect: bool,
    /// Whether the type of a conversion operator is being parsed. There, template arguments that
    /// follow a template parameter belong to the operator and not to the parameter.
    pub is_in_conversion: bool,
    depth: usize,
}

impl<'a> Parser<'a> {
    pub fn new(rest: &'a str, dialect: Dialect) -> Self {
        let (nodes, substitutions) = (Vec::with_capacity(64), Vec::new());
        Self {
            rest,
            dialect,
            nodes,
            substitutions,
            first_doubtful: None,
            has_used_dialect: false,
            is_in_conversion: false,
            depth: 0,
        }
    }

    pub fn add(&mut self, node: NameNode<'a>) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn text(&mut self, text: &'a str) -> NodeId {
        self.add(NameNode::Text(text))
    }

    pub fn between(&mut self, before: &'a str, node: NodeId, after: &'a str) -> NodeId {
        let parts = vec![self.text(before), node, self.text(after)];
        self.add(NameNode::Phrase(parts))
    }

    /// Records that some compilers don't count the latest substitution.
    pub fn doubt_latest(&mut self) {
        self.first_doubtful = self.first_doubtful.or(self.substitutions.len().checked_sub(1));
    }

    /// Returns what the back reference to `position` stands for, or `?` if compilers disagree.
    pub fn back_reference(&mut self, position: usize) -> Option<NodeId> {
        let node = *self.substitutions.get(position)?;
        if position + 1 == self.substitutions.len() {
            // A compiler that counted fewer substitutions could not have written this.
            self.first_doubtful = None;
        }
        let is_doubtful = self.first_doubtful.is_some_and(|first| position >= first);
        Some(if is_doubtful { self.text("?") } else { node })
    }

    /// Calls `parse`, unless the recursion is too deep. Every recursive call must go through this.
    pub fn nested(&mut self, parse: fn(&mut Self) -> Option<NodeId>) -> Option<NodeId> {
        self.depth += 1;
        let node = if self.depth < MAX_DEPTH { parse(self) } else { None };
        self.depth -= 1;
        node
    }

    /// Calls `parse` with `is_in_conversion` set to the given value, and then restores the old
    /// value.
    pub fn within<T>(&mut self, is_in_conversion: bool, parse: fn(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.is_in_conversion, is_in_conversion);
        let parsed = parse(self);
        self.is_in_conversion = before;
        parsed
    }

    /// Returns the next three bytes, with zeros past the end.
    pub fn peek(&self) -> [u8; 3] {
        [0, 1, 2].map(|at| self.rest.as_bytes().get(at).copied().unwrap_or(0))
    }

    pub fn take(&mut self, length: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(length)?;
        self.rest = rest;
        Some(taken)
    }

    pub fn take_while(&mut self, is_wanted: fn(&u8) -> bool) -> Option<&'a str> {
        self.take(self.rest.bytes().take_while(is_wanted).count())
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.expect(token).is_some()
    }

    pub fn expect(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    pub fn digits(&mut self) -> Option<&'a str> {
        self.take_while(u8::is_ascii_digit)
    }

    /// Parses an index in base `radix`, where `_` means 0 and `0_` means 1.
    pub fn position(&mut self, radix: u32) -> Option<usize> {
        let digits = self.take_while(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())?;
        self.expect("_")?;
        match digits {
            "" => Some(0),
            _ => Some(u32::from_str_radix(digits, radix).ok()? as usize + 1),
        }
    }

    /// Parses a decimal length, and an identifier of that length.
    pub fn identifier(&mut self) -> Option<&'a str> {
        let length = self.digits()?.parse().ok().filter(|&length| length > 0)?;
        self.take(length)
    }

    /// Parses items up to the token `end`, and consumes that token.
    pub fn list(&mut self, end: &str, item: fn(&mut Self) -> Option<NodeId>) -> Option<NodeId> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(item(self)?);
        }
        Some(self.add(NameNode::List(items)))
    }
}
