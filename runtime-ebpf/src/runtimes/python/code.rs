//! Gives each code object a number, by which user space knows its name, its file and its line table.
//!
//! A code object's address is reused at once, and its process may be gone before user space looks. So a
//! number stands for contents, which are sent when their hash is new. They are hashed again at every
//! sample, unless a version shows that the object is still the same.

use ehbpf_cpython::{CodeVersion, Ending, MAX_OBJECT_BYTES, Part, REFERENCE_TAGS};
use ehbpf_ir::{Cond, Field, FuncId, Helper, Int, Ptr, field};

use super::Python;
use super::state::{
    Entry, LASTING_ENTRIES, PASSING_ENTRIES, PIECE_BYTES, Reading, Shared, sent_entries,
};
use crate::Map;
use crate::generator::ScratchSlot;
use crate::generator::scratch::Scratch;
use crate::layout::{CodePiece, Control, PAGE, kind, link};
use crate::record::count::{NO_WAKEUP, mix};

/// How many bytes of code objects one sample may read.
const BUDGET: u32 = 1 << 20;
/// Versions start again if a program finalizes the interpreter and initializes it anew. So a version is
/// trusted for only 2²⁸ ns.
const EPOCH_SHIFT: u32 = 28;
/// The first read of an object brings this much, which is all of most names.
const FIRST_BYTES: usize = 192;
const CODE_CLASS: usize = Part::ALL.len();

const HASH: Field = field!(Reading, hash);
const FAILURE: Field = field!(Reading, failure);
/// The number under which a part is being sent, or 0 while it is only hashed.
const NUMBER: Field = field!(Reading, piece.number);

pub fn begin<'f>(p: &Python<'_>, scratch: Ptr<'f>, reading: Ptr<'f>) {
    let (b, samples) = (scratch.builder(), field!(Reading, samples));
    let now = b.call(Helper::KtimeGetNs, ());
    reading.store(field!(Reading, piece.time), now);
    reading.store(field!(Reading, piece.kind), kind::CODE);
    reading.store(samples, reading.load(samples) + 1);
    // A forked child counts its versions on from its parent's, and an exec starts a generation.
    let process = [field!(Scratch, sample.pid), field!(Scratch, sample.generation)];
    let process =
        process.into_iter().fold(seed(p, now), |key, field| mix(key, scratch.load(field)));
    let (lasting, passing) =
        (mix(process, now >> EPOCH_SHIFT), mix(process, !reading.load(samples)));
    // Each subinterpreter has versions of its own.
    let has_one = reading.load(field!(Reading, has_one_interpreter)).ne(0);
    reading.store(field!(Reading, version_key), b.select(has_one, lasting, passing));
    reading.store(field!(Reading, passing_key), passing);
    if let Some(offset) = p.layout.interpreter.freed_codes {
        let freed = p.word(reading.load(field!(Reading, interpreter)) + offset);
        reading.store(
            field!(Reading, unfreed_key),
            mix(reading.load(field!(Reading, version_key)), !freed),
        );
    }
    reading.store(field!(Reading, last_code), -1);
    reading.store(field!(Reading, budget), BUDGET);
}

/// Returns the start of each hash. Python's versions have different line tables, so each has its own.
fn seed<'f>(p: &Python<'_>, any: Int<'f>) -> Int<'f> {
    let control = p.g.control(any.builder());
    mix(
        control.load(field!(Control, seed)) + p.layout.minor,
        control.load(field!(Control, code_salt)),
    )
}

fn has_key<'f>(entry: Ptr<'f>, key: Int<'f>, value: Int<'f>) -> Cond {
    (entry.load(field!(Entry, check)) ^ value).eq(key)
}

fn fill<'f>(entry: Ptr<'f>, key: Int<'f>, value: Int<'f>) {
    entry.store(field!(Entry, check), key ^ value);
    entry.store(field!(Entry, value), value);
}

/// A table of [`Entry`]s in a [`Reading`], as its first entry and its length.
type Memo = (Field, usize);
const LASTING: Memo = (field!(Reading, lasting[0]), LASTING_ENTRIES);
const PASSING: Memo = (field!(Reading, passing[0]), PASSING_ENTRIES);

/// Returns the value that `memo` has for a key. If there is none, it is what `find` gives, and is kept
/// unless that is 0.
fn remembered<'f>(
    reading: Ptr<'f>,
    (first, length): Memo,
    key: Int<'f>,
    find: impl FnOnce() -> Int<'f>,
) -> Int<'f> {
    let (b, entry) = (key.builder(), || reading.element(first, key >> (64 - length.ilog2())));
    let value = b.var(entry().load(field!(Entry, value)));
    b.if_((!has_key(entry(), key, value.get())).unlikely(), || {
        value.set(find());
        b.if_(value.ne(0), || fill(entry(), key, value.get()));
    });
    value.get()
}

/// Returns the number of a frame's code, above its first traceable instruction. Returns 0 if that can't
/// be had, and `Reading::failure` then says why.
pub fn look_up<'f>(
    p: &Python<'_>,
    ScratchSlot { slot, .. }: ScratchSlot<'f>,
    reading: Ptr<'f>,
    frame: Ptr<'f>,
    identify: FuncId,
) -> Int<'f> {
    let (b, last, last_value) =
        (slot.builder(), field!(Reading, last_code), field!(Reading, last_value));
    let code = frame.load64(p.layout.frame.code) & !REFERENCE_TAGS;
    b.if_(code.ne(reading.load(last)), || {
        reading.store(last, code);
        let key = |start: Int<'f>| mix(start, reading.load(last));
        let by_contents = || b.call(identify, (slot, reading.load(last))).low32();
        let by_contents = || {
            let (number, object) = (by_contents(), reading.at(field!(Reading, object)));
            let first = p.layout.code.first_traceable.map_or(b.int(0), |it| object.load32(it));
            b.select(number.eq(0), 0, number << link::CODE_SHIFT | first)
        };
        let in_sample = || {
            remembered(
                reading,
                PASSING,
                key(reading.load(field!(Reading, passing_key))),
                by_contents,
            )
        };
        let by_version = || {
            let version = match p.layout.code.version {
                CodeVersion::None => return in_sample(),
                CodeVersion::InFunction(offset) => p.word(frame.load64(0) + offset).low32(),
                CodeVersion::InCode(offset) => p.word(reading.load(last) + offset).low32(),
            };
            let (start, value) =
                (mix(reading.load(field!(Reading, version_key)), version), b.var(0));
            b.if_else(
                version.ne(0),
                || value.set(remembered(reading, LASTING, key(start), by_contents)),
                || value.set(in_sample()),
            );
            value.get()
        };
        let value = match p.layout.interpreter.freed_codes {
            Some(_) => remembered(
                reading,
                LASTING,
                key(reading.load(field!(Reading, unfreed_key))),
                by_version,
            ),
            None => by_version(),
        };
        reading.store(last_value, value);
    });
    reading.load(last_value)
}

/// Emits a return of 0 with this failure, if the condition holds.
fn fail_if(reading: Ptr<'_>, condition: Cond, failure: Ending) {
    reading.builder().if_(condition.unlikely(), || {
        reading.store(FAILURE, failure as u8);
        reading.builder().ret(0);
    });
}

/// Fails unless `is_right` accepts the type at `class`. A type that was accepted last time isn't read.
fn check_class<'f>(
    reading: Ptr<'f>,
    accepted: Ptr<'f>,
    class: Int<'f>,
    is_right: impl FnOnce() -> Cond,
) {
    class.builder().if_(class.ne(accepted.load64(0)).or(class.eq(0)).unlikely(), || {
        fail_if(reading, !is_right(), Ending::Broken);
        accepted.store64(0, class);
    });
}

/// Defines `identify_code(slot, address)`, which copies a code object to `Reading::object` and returns its
/// number, or else 0.
pub fn define_identify(p: &Python<'_>) -> FuncId {
    let visit = define_visit(p);
    p.function("identify_code", 1, |ScratchSlot { slot, .. }, reading| {
        let (b, layout, code) = (slot.builder(), p.layout, reading.at(field!(Reading, object)));
        let bytes = layout.code.size.min(MAX_OBJECT_BYTES);
        fail_if(reading, p.read(code, bytes, b.param(1)).ne(0), Ending::Broken);
        let class = code.load64(layout.object.class);
        check_class(reading, reading.at(field!(Reading, classes[CODE_CLASS])), class, || {
            p.word(class + layout.object.class_size).eq(layout.code.size)
        });
        let object = |part: Part| code.load64(part.offset(layout));
        let visit = |part: Part| {
            b.call(visit, (slot, object(part), part as u8));
            b.ret_if(reading.load(FAILURE).ne(0).unlikely(), 0);
            reading.load(HASH)
        };

        reading.store(FAILURE, Ending::Whole as u8);
        reading.store(NUMBER, 0);
        let file = mix(reading.load(field!(Reading, passing_key)), object(Part::File));
        let key = remembered(reading, PASSING, !file, || visit(Part::File));
        let key = mix(key, code.load32(layout.code.first_line));
        let key = mix(mix(key, visit(Part::Name)), visit(Part::LineTable));

        b.ret(remembered(reading, LASTING, key, || {
            let set = |way: usize| {
                let index = (key >> (64 - sent_entries(p.g.config).ilog2())) & -2;
                p.shared(key).element(field!(Shared, sent[way]), index)
            };
            b.inline(|| {
                for way in 0..2 {
                    let number = set(way).load(field!(Entry, value));
                    b.ret_if(has_key(set(way), key, number), number);
                }
                // An odd number is never 0, and one of 31 bits is not taken for a record.
                let count = p.shared(key).fetch_add(field!(Shared, numbers), 2);
                reading.store(NUMBER, count & i32::MAX | 1);
                reading
                    .store(field!(Reading, piece.first_line), code.load32(layout.code.first_line));
                Part::ALL.into_iter().for_each(|part| _ = visit(part));
                set(1).copy_from(set(0), size_of::<Entry>());
                fill(set(0), key, reading.load(NUMBER));
                b.ret(reading.load(NUMBER));
            })
        }));
    })
}

/// Defines `visit_part(slot, object, part)`, which sends a part of a code object, or else hashes it into
/// `Reading::hash`.
fn define_visit(p: &Python<'_>) -> FuncId {
    let (hash_bytes, output) = (define_hash_bytes(p), define_output(p));
    p.function("visit_part", 2, |claimed @ ScratchSlot { slot, .. }, reading| {
        let (b, fields, head) =
            (slot.builder(), p.layout.object, reading.at(field!(Reading, bytes)));
        let (object, part, unread) = (b.param(1), b.param(2), b.label());
        let (data, left) = (field!(Reading, data), field!(Reading, left));
        reading.store(field!(Reading, piece.part), part);
        reading.store(field!(Reading, piece.unread), 0);

        // The next page may be unmapped, so the read enters it only for the object's header.
        let copied = b.var(b.int(PAGE) - (object & (PAGE - 1)));
        b.if_(copied.gt(FIRST_BYTES), || copied.set(FIRST_BYTES));
        b.if_(copied.lt(fields.ascii_data), || copied.set(fields.ascii_data));
        unread.jump_if(p.read(head, copied, object).ne(0).unlikely());
        let is_table = || part.eq(Part::LineTable as u8);
        let class = head.load64(fields.class);
        check_class(reading, reading.element(field!(Reading, classes[0]), part & 3), class, || {
            let flag = b.select(is_table(), Part::LineTable.class_flag(), Part::Name.class_flag());
            p.word(class + fields.class_flags).any_bits(flag)
        });

        let (width, limit) = (b.var(1), b.var(Part::LineTable.max_length()));
        reading.store(data, object + fields.bytes_data);
        b.if_(!is_table(), || {
            let state = head.load32(fields.text_state) >> fields.width_shift;
            width.set(state & 7);
            limit.set(Part::Name.max_length());
            fail_if(reading, width.eq(0).or(width.any_bits(width - 1)), Ending::Broken);
            reading.store(
                data,
                object + b.select(state.any_bits(16), fields.ascii_data, fields.wide_data),
            );
            b.if_((!state.any_bits(8)).unlikely(), || {
                reading.store(data, p.word(object + fields.wide_data))
            });
        });
        let length = head.load64(fields.length);
        let bytes = b.select(length.gt(limit), limit, length) * width;
        reading.store(field!(Reading, piece.width), width);
        reading.store(field!(Reading, piece.is_cut), b.select(length.gt(limit), 1, 0));
        reading.store(left, bytes);
        reading.store(HASH, mix(mix(seed(p, bytes), length), width.get()));
        let budget = reading.load(field!(Reading, budget)) - bytes;
        reading.store(field!(Reading, budget), budget);
        fail_if(reading, budget.slt(0), Ending::Broken);

        let start = reading.load(data) - object;
        b.if_(
            reading.load(NUMBER).eq(0).and(start.le(copied)).and((start + bytes).le(copied)),
            || b.ret(b.call(hash_bytes, (slot, start, bytes))),
        );
        let turns = Part::LineTable.max_length() / PIECE_BYTES as u32;
        p.g.repeat("visit_piece", turns, claimed, |b, ScratchSlot { slot, scratch }| {
            let reading = p.reading(scratch);
            let bytes = b.var(reading.load(left));
            b.if_(bytes.gt(PIECE_BYTES), || bytes.set(PIECE_BYTES));
            b.ret_if(
                p.read(reading.at(field!(Reading, bytes)), bytes, reading.load(data)).ne(0),
                1,
            );
            reading.store(data, reading.load(data) + bytes);
            reading.store(left, reading.load(left) - bytes);
            b.if_else(
                reading.load(NUMBER).eq(0),
                || _ = b.call(hash_bytes, (slot, 0, bytes)),
                || _ = b.call(output, (slot, bytes)),
            );
            b.ret(b.select(reading.load(left).eq(0).or(reading.load(FAILURE).ne(0)), 1, 0));
        });
        b.ret_if(reading.load(left).eq(0).or(reading.load(FAILURE).ne(0)).likely(), 0);

        // The page is a file's that was never touched, or is swapped out. User space can read it.
        unread.place();
        reading.store(HASH, mix(reading.load(field!(Reading, version_key)), object));
        reading.store(field!(Reading, piece.unread), object);
        fail_if(reading, object.eq(0), Ending::Broken);
        b.if_(reading.load(NUMBER).ne(0), || _ = b.call(output, (slot, 0)));
        b.ret(0);
    })
}

/// Defines `hash_bytes(slot, start, length)`, which mixes a range of `Reading::bytes` into the hash.
fn define_hash_bytes(p: &Python<'_>) -> FuncId {
    p.function("hash_bytes", 2, |ScratchSlot { slot, .. }, reading| {
        let (b, bytes) = (slot.builder(), reading.at(field!(Reading, bytes)));
        let (start, end) = (b.param(1), b.param(1) + b.param(2));
        b.ret_if(end.gt(PIECE_BYTES), 0);
        bytes.store64(end, 0);
        let (hash, next) = (b.var(reading.load(HASH)), b.var(start));
        b.for_range(0, PIECE_BYTES / 8, |_, words| {
            words.break_if((next - end).sge(0));
            hash.set(mix(hash.get(), bytes.load64(next & (PIECE_BYTES - 1))));
            next.set(next + 8);
        });
        reading.store(HASH, hash);
        b.ret(0);
    })
}

/// Defines `send_piece_of_code(slot, length)`, which sends `Reading::piece` and that many bytes.
fn define_output(p: &Python<'_>) -> FuncId {
    p.function("send_piece_of_code", 1, |ScratchSlot { slot, scratch }, reading| {
        let (b, since_wakeup) = (slot.builder(), field!(Scratch, bytes_since_wakeup));
        b.ret_if(b.param(1).gt(PIECE_BYTES), 0);
        let (piece, bytes) =
            (reading.at(field!(Reading, piece)), b.param(1) + size_of::<CodePiece>());
        scratch.store(since_wakeup, scratch.load(since_wakeup) + bytes);
        let error = b.call(Helper::RingbufOutput, (p.g.map(Map::Ring), piece, bytes, NO_WAKEUP));
        fail_if(reading, error.ne(0), Ending::NoRoom);
        b.ret(0);
    })
}
