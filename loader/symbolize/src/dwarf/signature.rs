//! The types of a function's parameters and result, in the detail that a tracer needs to read their
//! values.

use gimli::{Abbreviation, DwAte, DwTag, EntriesRaw};

use super::Slice;
use super::entry::{EntryLocation, EntryReference, reference};
use super::info::DebugInfo;

/// The most references that are followed from an entry to its origin, or from a type to its
/// underlying type.
const MAX_HOPS: usize = 16;
const MAX_PARAMETERS: usize = 64;
/// The most bytes in a function's entry, with all that is nested in it.
const MAX_FUNCTION_BYTES: u64 = 2 << 20;

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The types of the parameters, in order. The list ends early if the rest are unknown.
    pub parameters: Vec<ValueType>,
    /// The type of the result, or in Go of the first result. It is `None` if the function returns
    /// nothing, or if DWARF has no types for it.
    pub result: Option<ValueType>,
    /// Whether DWARF has types for the function at all. It has none for assembly, or with `-g1`.
    pub has_types: bool,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// An integer, a pointer, an enumeration or a boolean.
    Integer(Integer),
    /// A floating-point number that fits in a register.
    Float,
    Other,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integer {
    /// The size, which is 1, 2, 4 or 8.
    pub bytes: u8,
    pub is_signed: bool,
}

impl ValueType {
    pub fn integer(self) -> Option<Integer> {
        if let Self::Integer(integer) = self { Some(integer) } else { None }
    }
}

/// The attributes of an entry that matter for its type.
#[derive(Clone, Copy)]
struct TypedEntry {
    tag: DwTag,
    origin: Option<EntryLocation>,
    /// The entry that `DW_AT_type` refers to. The inner `None` is a type that can't be found, such
    /// as one in a type unit.
    type_entry: Option<Option<EntryLocation>>,
    bytes: Option<u64>,
    encoding: Option<DwAte>,
    /// Whether this is a result. Go lists a function's results among its parameters.
    is_result: bool,
    /// Whether the compiler has given the function a calling convention other than the normal one.
    is_unconventional: bool,
    is_prototyped: bool,
}

/// Follows references to types, in a file and in its dwz supplement.
pub(super) struct TypeReader<'a> {
    pub own: &'a mut DebugInfo,
    pub supplement: Option<&'a mut DebugInfo>,
}

impl TypeReader<'_> {
    /// Returns the signature of the function whose entry is at `offset`, or `None` if its DWARF is
    /// damaged.
    pub fn signature(&mut self, offset: u64) -> Option<Signature> {
        let (function, mut listed) = self.read(EntryLocation { offset, in_supplement: false })?;
        // A concrete instance may omit or reorder its unused parameters, so compare it with its
        // origin.
        let declared = function.origin.and_then(|origin| self.read(origin));
        let is_prototyped =
            function.is_prototyped || declared.as_ref().is_some_and(|(node, _)| node.is_prototyped);
        let is_complete = declared.is_none_or(|(_, declared)| declared.len() == listed.len());
        if function.is_unconventional || !is_complete {
            listed.clear();
        }
        let (mut parameters, mut result) = (Vec::new(), self.described(function));
        for parameter in listed {
            match self.described(parameter) {
                Some(described) if described.is_result => result = result.or(Some(described)),
                described => {
                    parameters.push(described.map_or(ValueType::Other, |d| self.type_of(d)))
                }
            }
        }
        let has_types =
            is_prototyped || parameters.iter().any(|&parameter| parameter != ValueType::Other);
        Some(Signature { parameters, result: result.map(|result| self.type_of(result)), has_types })
    }

    /// Returns the entry itself if it has a type, or else the first of its origins that has one.
    fn described(&mut self, mut node: TypedEntry) -> Option<TypedEntry> {
        for _ in 0..MAX_HOPS {
            if node.type_entry.is_some() {
                return Some(node);
            }
            node = self.read(node.origin?)?.0;
        }
        None
    }

    fn type_of(&mut self, mut node: TypedEntry) -> ValueType {
        for _ in 0..MAX_HOPS {
            let Some((next, _)) = node.type_entry.flatten().and_then(|place| self.read(place))
            else {
                break;
            };
            node = next;
            match node.tag {
                gimli::DW_TAG_base_type => return base_type(node),
                gimli::DW_TAG_enumeration_type if node.type_entry.is_none() => {
                    return base_type(node);
                }
                gimli::DW_TAG_pointer_type
                | gimli::DW_TAG_reference_type
                | gimli::DW_TAG_rvalue_reference_type => {
                    return ValueType::Integer(Integer { bytes: 8, is_signed: false });
                }
                gimli::DW_TAG_typedef
                | gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type
                | gimli::DW_TAG_atomic_type
                | gimli::DW_TAG_enumeration_type => {}
                _ => break,
            }
        }
        ValueType::Other
    }

    /// Reads an entry, and also its parameters if it is a function.
    fn read(&mut self, place: EntryLocation) -> Option<(TypedEntry, Vec<TypedEntry>)> {
        let info = if place.in_supplement { self.supplement.as_mut()? } else { &mut self.own };
        let unit = info.unit_around(place.offset).ok()?;
        let left = unit.extent.end.checked_sub(place.offset)?;
        let start = EntryLocation { offset: unit.extent.start, ..place };
        let mut window = 512;
        while place.offset >= unit.first_entry && window <= MAX_FUNCTION_BYTES {
            let bytes = info.sections.info.read(place.offset, window.min(left)).ok()?;
            let mut entries = unit.entries(info.sections.slice(&bytes), place.offset);
            match read_with_parameters(&mut entries, start) {
                Err(gimli::Error::UnexpectedEof(_)) if window < left => window *= 8,
                read => return read.ok()?,
            }
        }
        None
    }
}

fn base_type(node: TypedEntry) -> ValueType {
    let Some(bytes @ (1 | 2 | 4 | 8)) = node.bytes else { return ValueType::Other };
    let integer = |is_signed| ValueType::Integer(Integer { bytes: bytes as u8, is_signed });
    match node.encoding {
        // Only an enumeration has no encoding.
        None | Some(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char) => integer(true),
        Some(
            gimli::DW_ATE_unsigned
            | gimli::DW_ATE_unsigned_char
            | gimli::DW_ATE_boolean
            | gimli::DW_ATE_address
            | gimli::DW_ATE_UTF,
        ) => integer(false),
        Some(gimli::DW_ATE_float) => ValueType::Float,
        Some(_) => ValueType::Other,
    }
}

/// Reads the next entry, and its parameters if it is a function. `unit` is the start of their unit.
fn read_with_parameters(
    entries: &mut EntriesRaw<Slice>,
    unit: EntryLocation,
) -> gimli::Result<Option<(TypedEntry, Vec<TypedEntry>)>> {
    let Some(abbreviation) = entries.read_abbreviation()? else { return Ok(None) };
    let (node, mut parameters) = (read_node(entries, abbreviation, unit)?, Vec::new());
    while node.tag == gimli::DW_TAG_subprogram
        && entries.next_depth() > 0
        && parameters.len() < MAX_PARAMETERS
    {
        let is_child = entries.next_depth() == 1;
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        match abbreviation.tag() {
            // A parameter pack has no type, so the parameters from there on are unknown.
            gimli::DW_TAG_formal_parameter | gimli::DW_TAG_GNU_formal_parameter_pack
                if is_child =>
            {
                parameters.push(read_node(entries, abbreviation, unit)?)
            }
            _ => entries.skip_attributes(abbreviation.attributes())?,
        }
    }
    Ok(Some((node, parameters)))
}

fn read_node(
    entries: &mut EntriesRaw<Slice>,
    abbreviation: &Abbreviation,
    unit: EntryLocation,
) -> gimli::Result<TypedEntry> {
    let (origin, type_entry, bytes, encoding, is_result, is_unconventional, is_prototyped) =
        Default::default();
    let tag = abbreviation.tag();
    let mut node = TypedEntry {
        tag,
        origin,
        type_entry,
        bytes,
        encoding,
        is_result,
        is_unconventional,
        is_prototyped,
    };
    for &specification in abbreviation.attributes() {
        let value = entries.read_attribute(specification)?.raw_value();
        let place = reference(value).map(|reference| match reference {
            EntryReference::Unit(offset) => {
                EntryLocation { offset: unit.offset.saturating_add(offset), ..unit }
            }
            EntryReference::Section(offset) => EntryLocation { offset, ..unit },
            EntryReference::Supplement(offset) => EntryLocation { offset, in_supplement: true },
        });
        match specification.name() {
            gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => node.origin = place,
            gimli::DW_AT_type => node.type_entry = Some(place),
            gimli::DW_AT_byte_size => node.bytes = value.udata_value(),
            gimli::DW_AT_encoding => node.encoding = value.u8_value().map(DwAte),
            gimli::DW_AT_variable_parameter => {
                node.is_result = value == gimli::AttributeValue::Flag(true)
            }
            gimli::DW_AT_prototyped => {
                node.is_prototyped = value == gimli::AttributeValue::Flag(true)
            }
            gimli::DW_AT_calling_convention => {
                node.is_unconventional = value.u8_value() != Some(gimli::DW_CC_normal.0)
            }
            _ => {}
        }
    }
    Ok(node)
}
