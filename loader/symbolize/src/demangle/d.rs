//! Demangles D's symbols to their qualified names, with no parameters or template arguments.
//!
//! Types and values are only skipped, so no back reference to one is ever followed.

use ehbpf_elf::limits::MAX_NAME_BYTES;

/// How deeply types and values may nest.
const MAX_DEPTH: usize = 200;
/// How much may be read for each byte of the symbol. Some bytes are read again, since only what
/// follows a function's type shows whether it belongs to a name.
const WORK_PER_BYTE: usize = 64;

pub(super) fn demangle(symbol: &str) -> Option<String> {
    let work = WORK_PER_BYTE * symbol.len();
    let mut parser = Parser { symbol, position: 0, depth: 0, work };
    let mut parts = parser.mangled_name()?;
    // A clone's suffix, such as `.cold`, may follow.
    if !matches!(parser.peek(), None | Some(b'.')) {
        return None;
    }
    // A function template is a template that holds a function of the same name.
    parts.dedup_by(|part, before| before.is_template && part.name == before.name);
    let length: usize = parts.iter().map(|part| part.name.len() + 1).sum();
    (length <= MAX_NAME_BYTES).then(|| Vec::from_iter(parts.iter().map(|it| it.name)).join("."))
}

struct Part<'a> {
    name: &'a str,
    is_template: bool,
}

struct Parser<'a> {
    symbol: &'a str,
    position: usize,
    depth: usize,
    work: usize,
}

impl<'a> Parser<'a> {
    fn mangled_name(&mut self) -> Option<Vec<Part<'a>>> {
        self.eat("_D").then_some(())?;
        let parts = self.qualified_name()?;
        if !self.eat("Z") {
            self.eat("M");
            self.skip_type()?;
        }
        Some(parts)
    }

    fn qualified_name(&mut self) -> Option<Vec<Part<'a>>> {
        let mut parts = Vec::new();
        loop {
            parts.push(self.nested(Self::part)?);
            // A function's type stands between its name and the names of what it holds.
            let end = self.position;
            if self.eat("M") {
                while self.eat_one_of(b"xyO") || self.eat("Ng") {}
            }
            if self.skip_parameters().is_none() || !self.is_at_part() {
                self.position = end;
            }
            if !self.is_at_part() {
                parts.retain(|part| !part.name.is_empty());
                return (!parts.is_empty()).then_some(parts);
            }
        }
    }

    fn is_at_part(&self) -> bool {
        let start = self.back_reference().map_or(self.position, |(target, _)| target);
        let rest = &self.symbol.as_bytes()[start..];
        matches!(rest, [b'0'..=b'9', ..] | [b'_', b'_', b'T' | b'U', ..])
    }

    fn part(&mut self) -> Option<Part<'a>> {
        let is_template = self.eat("__T") || self.eat("__U");
        let name = self.identifier()?;
        while is_template && !self.eat("Z") {
            self.nested(Self::skip_template_argument)?;
        }
        Some(Part { name, is_template })
    }

    fn identifier(&mut self) -> Option<&'a str> {
        let reference = self.back_reference();
        if let Some((target, _)) = reference {
            self.position = target;
        }
        let length = if self.eat("0") { 0 } else { self.number()? };
        let name = self.take(length);
        if let Some((_, end)) = reference {
            self.position = end;
        }
        name
    }

    /// If a back reference is next, returns the position that it refers to, and its own end.
    fn back_reference(&self) -> Option<(usize, usize)> {
        let digits = self.symbol.as_bytes()[self.position..].strip_prefix(b"Q")?;
        let mut distance = 0usize;
        for (index, digit) in digits.iter().enumerate().take(8) {
            let value = digit.is_ascii_alphabetic().then(|| digit.to_ascii_lowercase() - b'a')?;
            distance = distance.checked_mul(26)?.checked_add(value.into())?;
            if digit.is_ascii_lowercase() {
                return Some((self.position.checked_sub(distance)?, self.position + index + 2));
            }
        }
        None
    }

    fn skip_template_argument(&mut self) -> Option<()> {
        self.eat("H");
        match self.take(1)? {
            "T" => self.skip_type(),
            "V" => {
                let is_map = self.peek() == Some(b'H');
                self.skip_type()?;
                self.skip_value(if is_map { 2 } else { 1 })
            }
            "S" if self.peek() == Some(b'_') && !self.is_at_part() => self.mangled_name().map(drop),
            "S" => self.qualified_name().map(drop),
            "X" => self.identifier().map(drop),
            _ => None,
        }
    }

    /// Skips a value. If it is an array, each element has `width` values.
    fn skip_value(&mut self, width: usize) -> Option<()> {
        match self.take(1)? {
            "n" => Some(()),
            "i" | "N" => self.skip_while(u8::is_ascii_digit),
            "e" => self.skip_float(),
            "c" => self.skip_float().filter(|_| self.eat("c")).and_then(|_| self.skip_float()),
            "a" | "w" | "d" => {
                let length = self.number()?;
                self.take(length.checked_mul(2)?.checked_add(1)?).map(drop)
            }
            "A" | "S" => (0..self.number()?.checked_mul(width)?)
                .try_for_each(|_| self.nested(|this| this.skip_value(1))),
            "f" => self.mangled_name().map(drop),
            _ => None,
        }
    }

    fn skip_float(&mut self) -> Option<()> {
        if self.eat("NAN") || self.eat("INF") || self.eat("NINF") {
            return Some(());
        }
        self.eat("N");
        self.skip_while(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F'))?;
        self.eat("P").then_some(())?;
        self.eat("N");
        self.skip_while(u8::is_ascii_digit)
    }

    fn skip_type(&mut self) -> Option<()> {
        self.nested(|this| {
            if let Some((_, end)) = this.back_reference() {
                this.position = end;
                return Some(());
            }
            if this.is_at_function() {
                return this.skip_parameters().and_then(|_| this.skip_type());
            }
            match this.take(1)?.as_bytes()[0] {
                // A qualifier, an array, a pointer or a delegate.
                b'x' | b'y' | b'O' | b'A' | b'P' | b'D' => this.skip_type(),
                b'N' if this.eat_one_of(b"gh") => this.skip_type(),
                b'N' => this.eat("n").then_some(()),
                b'G' => this.number().and_then(|_| this.skip_type()),
                b'H' => this.skip_type().and_then(|_| this.skip_type()),
                b'C' | b'S' | b'E' | b'T' => this.qualified_name().map(drop),
                b'B' => (0..this.number()?).try_for_each(|_| this.skip_type()),
                b'z' => this.eat_one_of(b"ik").then_some(()),
                letter => letter.is_ascii_lowercase().then_some(()),
            }
        })
    }

    /// Returns whether the letter of a calling convention is next.
    fn is_at_function(&self) -> bool {
        matches!(self.peek(), Some(b'F' | b'U' | b'W' | b'R' | b'Y'))
    }

    /// Skips a function's type, up to its result.
    fn skip_parameters(&mut self) -> Option<()> {
        self.is_at_function().then(|| self.position += 1)?;
        const ATTRIBUTES: [&str; 10] = ["Na", "Nb", "Nc", "Nd", "Ne", "Nf", "Ni", "Nj", "Nl", "Nm"];
        while ATTRIBUTES.iter().any(|attribute| self.eat(attribute)) {}
        while !self.eat_one_of(b"XYZ") {
            while self.eat_one_of(b"MIJKL") || self.eat("Nk") {}
            self.skip_type()?;
        }
        Some(())
    }

    /// Runs `parse` one level deeper, unless the depth or the work is used up.
    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if self.depth == MAX_DEPTH || self.work == 0 {
            self.work = 0;
            return None;
        }
        (self.depth, self.work) = (self.depth + 1, self.work - 1);
        let result = parse(self);
        self.depth -= 1;
        result
    }

    fn number(&mut self) -> Option<usize> {
        let start = self.position;
        self.skip_while(u8::is_ascii_digit)?;
        self.symbol[start..self.position].parse().ok()
    }

    /// Skips the bytes that pass `test`, of which there must be at least one.
    fn skip_while(&mut self, test: fn(&u8) -> bool) -> Option<()> {
        let count =
            self.symbol.as_bytes()[self.position..].iter().take_while(|it| test(it)).count();
        self.position += count;
        self.work = self.work.saturating_sub(count);
        (count > 0).then_some(())
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let text = self.symbol.get(self.position..self.position.checked_add(length)?)?;
        self.position += length;
        Some(text)
    }

    fn peek(&self) -> Option<u8> {
        self.symbol.as_bytes().get(self.position).copied()
    }

    fn eat(&mut self, text: &str) -> bool {
        let is_next = self.symbol.as_bytes()[self.position..].starts_with(text.as_bytes());
        self.advance_if(is_next, text.len())
    }

    fn eat_one_of(&mut self, letters: &[u8]) -> bool {
        self.advance_if(self.peek().is_some_and(|next| letters.contains(&next)), 1)
    }

    fn advance_if(&mut self, condition: bool, length: usize) -> bool {
        if condition {
            self.position += length;
            self.work = self.work.saturating_sub(1);
        }
        condition
    }
}
