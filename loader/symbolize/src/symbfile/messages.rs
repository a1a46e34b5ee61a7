//! The wire format of the records. Where two fields can give the same value, such as an address and
//! its delta, a record has only one of them.

pub(super) const HEADER: u64 = 1;
pub(super) const RANGE: u64 = 2;
pub(super) const RETURN_PAD: u64 = 3;
pub(super) const STRING_TABLE: u64 = 4;

#[derive(prost::Message)]
pub(super) struct RangeRecord {
    #[prost(sint64, optional, tag = "1")]
    pub address_delta: Option<i64>,
    #[prost(uint64, optional, tag = "12")]
    pub address: Option<u64>,
    #[prost(uint64, tag = "2")]
    pub length: u64,
    #[prost(string, optional, tag = "3")]
    pub function: Option<String>,
    #[prost(uint32, optional, tag = "9")]
    pub function_index: Option<u32>,
    #[prost(string, optional, tag = "4")]
    pub file: Option<String>,
    #[prost(uint32, optional, tag = "10")]
    pub file_index: Option<u32>,
    #[prost(uint32, tag = "5")]
    pub call_line: u32,
    #[prost(string, optional, tag = "6")]
    pub call_file: Option<String>,
    #[prost(uint32, optional, tag = "11")]
    pub call_file_index: Option<u32>,
    #[prost(uint32, tag = "7")]
    pub depth: u32,
    #[prost(message, optional, tag = "8")]
    pub line_table: Option<LineColumns>,
}

#[derive(prost::Message)]
pub(super) struct LineColumns {
    #[prost(uint32, repeated, tag = "1")]
    pub offset_deltas: Vec<u32>,
    #[prost(uint32, repeated, tag = "2")]
    pub lines: Vec<u32>,
}

/// The frames at one return address. The three lists are parallel, and start with the outermost
/// frame.
#[derive(prost::Message)]
pub(super) struct ReturnPadRecord {
    #[prost(sint64, optional, tag = "1")]
    pub address_delta: Option<i64>,
    #[prost(uint64, optional, tag = "5")]
    pub address: Option<u64>,
    #[prost(uint32, repeated, tag = "2")]
    pub function_indexes: Vec<u32>,
    #[prost(uint32, repeated, tag = "3")]
    pub file_indexes: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    pub lines: Vec<u32>,
}

#[derive(prost::Message)]
pub(super) struct StringTableRecord {
    #[prost(string, repeated, tag = "1")]
    pub strings: Vec<String>,
}
