//! Parses and prints `--weight`: a value, and optionally its type.

use std::fmt;
use std::str::FromStr;

use ehbpf_runtime::layout::Argument;
pub use ehbpf_symbolize::Integer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightExpression {
    pub value: WeightValue,
    /// The type that the user stated. It overrides what DWARF, a note or the kernel says.
    pub stated_type: Option<Integer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WeightValue {
    Argument(usize),
    Result,
    /// The tracepoint's field of this name.
    Field(String),
}

const TYPES: [&str; 8] = ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"];

impl WeightExpression {
    /// Returns `argument` with the stated type. It is never read past its own size.
    pub(super) fn retype(&self, argument: Argument) -> Argument {
        self.stated_type.map_or(argument, |stated| with_type(argument, stated))
    }
}

pub(super) fn with_type(argument: Argument, integer: Integer) -> Argument {
    let (bytes, is_signed) = (integer.bytes.min(argument.bytes), integer.is_signed.into());
    // If the stated type is wider, the argument's own type is kept, since its values all fit.
    if bytes < integer.bytes { argument } else { Argument { bytes, is_signed, ..argument } }
}

impl FromStr for WeightExpression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((value, name)) = text.split_once(':') else {
            return Ok(Self { value: text.parse()?, stated_type: None });
        };
        let Some(index) = TYPES.iter().position(|&known| known == name) else {
            return Err(format!("a weight's type is one of {}", TYPES.join(", ")));
        };
        let integer = Integer { bytes: 1 << (index / 2), is_signed: index % 2 == 1 };
        Ok(Self { value: value.parse()?, stated_type: Some(integer) })
    }
}

impl fmt::Display for WeightExpression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)?;
        self.stated_type.map_or(Ok(()), |Integer { bytes, is_signed }| {
            write!(f, ":{}{}", if is_signed { 'i' } else { 'u' }, 8 * bytes)
        })
    }
}

impl FromStr for WeightValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = text.starts_with(|c: char| !c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        match text.strip_prefix("arg").map(str::parse) {
            _ if !is_name => Err("a weight is argN, retval or a tracepoint's field".to_owned()),
            Some(Ok(number)) => Ok(Self::Argument(number)),
            _ if text == "retval" => Ok(Self::Result),
            _ => Ok(Self::Field(text.to_owned())),
        }
    }
}

impl fmt::Display for WeightValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Argument(number) => write!(f, "arg{number}"),
            Self::Result => f.write_str("retval"),
            Self::Field(name) => f.write_str(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_may_follow_any_value() {
        let stated = |text: &str| text.parse::<WeightExpression>().map(|weight| weight.stated_type);
        assert_eq!(stated("retval"), Ok(None));
        assert_eq!(stated("retval:i32"), Ok(Some(Integer { bytes: 4, is_signed: true })));
        assert_eq!(stated("count:u8"), Ok(Some(Integer { bytes: 1, is_signed: false })));
        for text in TYPES.map(|name| format!("arg3:{name}")) {
            assert_eq!(text.parse::<WeightExpression>().unwrap().to_string(), text);
        }
        for text in ["arg0:", "arg0:int", "arg0:i128", ":i32", "arg0:i32:i32"] {
            assert!(stated(text).is_err(), "{text}");
        }
    }
}
