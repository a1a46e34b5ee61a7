//! Struct offsets, tracepoint signatures and functions' ids from the running kernel's BTF.
//!
//! aya's BTF parser builds every one of the kernel's 150,000 types, which would be most of our
//! start-up time. This one only indexes where each type starts.

use std::iter;

use anyhow::{Context, Result, ensure};
use aya_obj::btf::BtfKind;
use foldhash::HashSet;

const MAGIC: u16 = 0xeb9f;
const TYPE_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
/// The most qualifiers and typedefs that are followed on one type. The kernel has the same limit.
const MAX_QUALIFIERS: usize = 32;

pub struct BtfIndex<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// The offset of each type in `types`. The first entry is for type id 1.
    starts: Vec<u32>,
    /// The structs and typedefs.
    named: Vec<BtfType>,
    /// The name's offset in `strings`, and the type id, of each function.
    functions: Vec<(u32, u32)>,
    /// Whether parsing stopped at a BTF kind that we don't know. Its length is unknown, so the
    /// types after it can't be found.
    is_partial: bool,
}

#[derive(Clone, Copy)]
struct BtfType {
    start: usize,
    name: u32,
    kind: BtfKind,
    entries: usize,
    has_bitfields: bool,
    size_or_type: u32,
}

impl<'a> BtfIndex<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(bytes.starts_with(&MAGIC.to_ne_bytes()), "it is not BTF");
        let section = |field| -> Option<&'a [u8]> {
            let start = word(bytes, 4)? as usize + word(bytes, field)? as usize;
            bytes.get(start..start + word(bytes, field + 4)? as usize)
        };
        let (types, strings) = section(8).zip(section(16)).context("it is cut short")?;
        let (starts, named, functions) = Default::default();
        let mut btf = Self { types, strings, starts, named, functions, is_partial: false };
        let mut start = 0;
        while let Some(entry) = btf.type_at(start) {
            btf.starts.push(start as u32);
            match entry.kind {
                BtfKind::Struct | BtfKind::Typedef => btf.named.push(entry),
                BtfKind::Func => btf.functions.push((entry.name, btf.starts.len() as u32)),
                _ => {}
            }
            start += TYPE_BYTES + entry.trailing_bytes();
        }
        Ok(Self { is_partial: start < types.len(), ..btf })
    }

    /// Returns the bit offset in `structure` of a field such as `thread.fsbase`.
    pub fn bit_offset(&self, structure: &str, path: &str) -> Result<u32> {
        let start = (0, self.named(BtfKind::Struct, structure)?);
        let found = path.split('.').try_fold(start, |(bits, within), name| {
            let (offset, member) = self.member(within, name)?;
            Some((offset.checked_add(bits)?, member))
        });
        let lack = || format!("struct {structure} has no field {path}{}", self.caveat());
        Ok(found.with_context(lack)?.0)
    }

    pub fn tracepoint_arguments(&self, tracepoint: &str) -> Result<u32> {
        let typedef = self.named(BtfKind::Typedef, &format!("btf_trace_{tracepoint}"))?;
        let prototype =
            self.by_id(typedef.size_or_type).and_then(|pointer| self.by_id(pointer.size_or_type));
        // The first parameter is the tracepoint's own data.
        let arguments = prototype.and_then(|prototype| prototype.entries.checked_sub(1));
        Ok(arguments.with_context(|| format!("tracepoint {tracepoint} has no prototype"))? as u32)
    }

    pub fn function_id(&self, function: &str) -> Option<u32> {
        self.functions.iter().find(|&&(name, _)| self.is_named(name, function)).map(|&(_, id)| id)
    }

    fn named(&self, kind: BtfKind, name: &str) -> Result<BtfType> {
        let mut types = self.named.iter().copied();
        let found = types.find(|entry| entry.kind == kind && self.is_named(entry.name, name));
        found.with_context(|| format!("it has no type {name}{}", self.caveat()))
    }

    fn caveat(&self) -> &'static str {
        if self.is_partial { ", up to a type of an unknown kind; try a newer ehbpf" } else { "" }
    }

    /// Returns a member's bit offset and its type. Anonymous structs and unions are searched too.
    fn member(&self, outermost: BtfType, name: &str) -> Option<(u32, BtfType)> {
        let (mut waiting, mut seen) = (vec![(0, outermost)], HashSet::default());
        while let Some((base, within)) = waiting.pop() {
            let has_members = matches!(within.kind, BtfKind::Struct | BtfKind::Union);
            if !has_members || !seen.insert(within.start) {
                continue;
            }
            for (member_name, offset, member) in self.members(within) {
                let found = (offset.checked_add(base)?, member);
                if member_name == 0 {
                    waiting.push(found);
                } else if self.is_named(member_name, name) {
                    return Some(found);
                }
            }
        }
        None
    }

    /// Returns the name, the bit offset and the type of each member of a struct or union.
    fn members(&self, within: BtfType) -> impl Iterator<Item = (u32, u32, BtfType)> {
        let mask = if within.has_bitfields { 0xff_ffff } else { u32::MAX };
        (0..within.entries).filter_map(move |index| {
            let at = within.start + TYPE_BYTES + index * MEMBER_BYTES;
            let member = self.unqualified(word(self.types, at + 4)?)?;
            Some((word(self.types, at)?, word(self.types, at + 8)? & mask, member))
        })
    }

    fn unqualified(&self, id: u32) -> Option<BtfType> {
        use BtfKind::{Const, Restrict, TypeTag, Typedef, Volatile};
        iter::successors(self.by_id(id), |entry| self.by_id(entry.size_or_type))
            .take(MAX_QUALIFIERS + 1)
            .find(|entry| !matches!(entry.kind, Const | Restrict | TypeTag | Typedef | Volatile))
    }

    fn by_id(&self, id: u32) -> Option<BtfType> {
        self.type_at(*self.starts.get(id.checked_sub(1)? as usize)? as usize)
    }

    fn type_at(&self, start: usize) -> Option<BtfType> {
        let info = word(self.types, start + 4)?;
        Some(BtfType {
            start,
            name: word(self.types, start)?,
            kind: BtfKind::try_from((info >> 24) & 0x1f).ok()?,
            entries: info as usize & 0xffff,
            has_bitfields: info >> 31 == 1,
            size_or_type: word(self.types, start + 8)?,
        })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).unwrap_or_default();
        text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes())
    }
}

impl BtfType {
    fn trailing_bytes(self) -> usize {
        use BtfKind::{Array, DataSec, DeclTag, Enum, Enum64, FuncProto, Int, Struct, Union, Var};
        match self.kind {
            Int | Var | DeclTag => 4,
            Array => 12,
            Enum | FuncProto => 8 * self.entries,
            Struct | Union | DataSec | Enum64 => MEMBER_BYTES * self.entries,
            _ => 0,
        }
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRUCT: u32 = (BtfKind::Struct as u32) << 24;

    /// Returns a BTF blob with these types. In its string table, offset 1 is `a` and offset 3 is
    /// `b`.
    fn with_types(types: &[u32]) -> Vec<u8> {
        let length = size_of_val(types) as u32;
        let header = [MAGIC.into(), 24, 0, length, length, 5];
        let words = header.iter().chain(types).flat_map(|word| word.to_ne_bytes());
        words.chain(*b"\0a\0b\0").collect()
    }

    #[test]
    fn an_unknown_kind_hides_only_the_types_after_it() {
        // `struct a { struct a b; }` with `b` at bit 64, the unknown type, and `struct b {}`.
        let bytes = with_types(&[1, STRUCT | 1, 16, 3, 1, 64, 0, 31 << 24, 0, 3, STRUCT, 0]);
        let btf = BtfIndex::parse(&bytes).unwrap();
        assert_eq!(btf.bit_offset("a", "b").unwrap(), 64);
        assert!(btf.bit_offset("b", "a").unwrap_err().to_string().contains("unknown kind"));
    }

    #[test]
    fn cycles_and_offsets_that_overflow_give_no_field() {
        let typedef = (BtfKind::Typedef as u32) << 24;
        for types in [
            &[1, STRUCT | 1, 8, 3, 2, 0, 3, typedef, 2][..],
            &[1, STRUCT | 2, 8, 0, 1, 0, 0, 1, 0],
            &[1, STRUCT | 1, 8, 3, 1, u32::MAX],
        ] {
            let bytes = with_types(types);
            let error = BtfIndex::parse(&bytes).unwrap().bit_offset("a", "b.b").unwrap_err();
            assert_eq!(error.to_string(), "struct a has no field b.b");
        }
    }
}
