//! The attributes of a debugging information entry that naming needs.

use ehbpf_elf::limits::truncate_name;
use gimli::{Abbreviation, AttributeValue, EntriesRaw};

use super::Slice;

/// The value of a string attribute: the string itself, or its offset or index in a string section.
#[derive(Clone)]
pub(super) enum StringValue {
    Inline(Box<str>),
    Offset(u64),
    Index(u64),
    LineOffset(u64),
    SupplementOffset(u64),
}

#[derive(Clone, Copy)]
pub(super) enum AddressValue {
    Direct(u64),
    Index(usize),
    /// A value of `DW_AT_high_pc` that is the distance from `DW_AT_low_pc`.
    Length(u64),
}

#[derive(Clone, Copy)]
pub(super) enum RangeList {
    Offset(usize),
    Index(usize),
}

/// A reference to another entry. The case says what the offset counts from.
#[derive(Clone, Copy)]
pub(super) enum EntryReference {
    Unit(u64),
    Section(u64),
    Supplement(u64),
}

/// The offset of an entry in `.debug_info`, either of the file itself or of its dwz supplement.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct EntryLocation {
    pub offset: u64,
    pub in_supplement: bool,
}

#[derive(Default)]
pub(super) struct DebugEntry {
    pub name: Option<StringValue>,
    pub linkage_name: Option<StringValue>,
    /// The entry's abstract instance or declaration, which may hold its name.
    pub origin: Option<EntryReference>,
    pub low: Option<AddressValue>,
    pub high: Option<AddressValue>,
    pub ranges: Option<RangeList>,
    pub call_file: Option<u64>,
    pub call_line: Option<u64>,
    pub line_program: Option<u64>,
    pub directory: Option<StringValue>,
    pub split_name: Option<StringValue>,
    pub split_id: Option<u64>,
    pub string_offsets_base: Option<u64>,
    pub address_base: Option<usize>,
    pub ranges_base: Option<usize>,
}

impl StringValue {
    pub fn from_value(value: AttributeValue<Slice>) -> Option<Self> {
        Some(match value {
            AttributeValue::String(text) => Self::Inline(truncate_name(&text).into()),
            AttributeValue::DebugStrRef(offset) => Self::Offset(offset.0 as u64),
            AttributeValue::DebugStrOffsetsIndex(index) => Self::Index(index.0 as u64),
            AttributeValue::DebugLineStrRef(offset) => Self::LineOffset(offset.0 as u64),
            AttributeValue::DebugStrRefSup(offset) => Self::SupplementOffset(offset.0 as u64),
            _ => return None,
        })
    }
}

impl DebugEntry {
    pub fn read(
        entries: &mut EntriesRaw<Slice>,
        abbreviation: &Abbreviation,
    ) -> gimli::Result<Self> {
        let mut entry = Self::default();
        for &specification in abbreviation.attributes() {
            let value = entries.read_attribute_inline(specification)?.raw_value();
            let number = || value.udata_value().or(value.offset_value().map(|o| o as u64));
            let offset = || number().map(|offset| offset as usize);
            match specification.name() {
                gimli::DW_AT_name => entry.name = StringValue::from_value(value),
                gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                    entry.linkage_name = StringValue::from_value(value);
                }
                gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                    entry.origin = reference(value);
                }
                gimli::DW_AT_low_pc => entry.low = address(value),
                gimli::DW_AT_high_pc => entry.high = address(value),
                gimli::DW_AT_ranges => {
                    entry.ranges = match value {
                        AttributeValue::DebugRngListsIndex(index) => {
                            Some(RangeList::Index(index.0))
                        }
                        _ => offset().map(RangeList::Offset),
                    }
                }
                gimli::DW_AT_call_file => entry.call_file = number(),
                gimli::DW_AT_call_line => entry.call_line = number(),
                gimli::DW_AT_stmt_list => entry.line_program = number(),
                gimli::DW_AT_comp_dir => entry.directory = StringValue::from_value(value),
                gimli::DW_AT_dwo_name | gimli::DW_AT_GNU_dwo_name => {
                    entry.split_name = StringValue::from_value(value);
                }
                gimli::DW_AT_GNU_dwo_id => entry.split_id = number(),
                gimli::DW_AT_str_offsets_base => entry.string_offsets_base = number(),
                gimli::DW_AT_addr_base | gimli::DW_AT_GNU_addr_base => {
                    entry.address_base = offset()
                }
                gimli::DW_AT_rnglists_base | gimli::DW_AT_GNU_ranges_base => {
                    entry.ranges_base = offset();
                }
                _ => {}
            }
        }
        Ok(entry)
    }
}

fn address(value: AttributeValue<Slice>) -> Option<AddressValue> {
    match value {
        AttributeValue::Addr(address) => Some(AddressValue::Direct(address)),
        AttributeValue::DebugAddrIndex(index) => Some(AddressValue::Index(index.0)),
        _ => value.udata_value().map(AddressValue::Length),
    }
}

pub(super) fn reference(value: AttributeValue<Slice>) -> Option<EntryReference> {
    match value {
        AttributeValue::UnitRef(offset) => Some(EntryReference::Unit(offset.0 as u64)),
        AttributeValue::DebugInfoRef(offset) => Some(EntryReference::Section(offset.0 as u64)),
        AttributeValue::DebugInfoRefSup(offset) => {
            Some(EntryReference::Supplement(offset.0 as u64))
        }
        _ => None,
    }
}
