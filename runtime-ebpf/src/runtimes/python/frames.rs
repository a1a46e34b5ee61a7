//! Follows a chain of Python frames, and appends a word to the sample for each link.

use ehbpf_cpython::{
    CFRAME_FRAME, CFRAME_PREVIOUS, CFRAME_PREVIOUS_3_12, Ending, IS_ENTRY, OWNER_GENERATOR,
    OWNER_SHIM, PythonFrame, REFERENCE_TAGS, Records,
};
use ehbpf_ir::{Cond, FuncId, Int, Ptr, field};

use super::state::{LONE_FRAME, Reading, step};
use super::{Python, code};
use crate::generator::ScratchSlot;
use crate::layout::{PAGE, link};
use crate::runtimes::{push_word, user_words};

/// A frame that is no further than this below the last one is taken to be on the same data stack.
const MAX_FRAME_DISTANCE: u32 = 1024;

pub fn begin(p: &Python<'_>, reading: Ptr<'_>) {
    reading.store(field!(Reading, room), p.g.config.max_depth);
    reading.store(field!(Reading, last_frame), 0);
    reading.store(field!(Reading, window_start), 0);
    reading.store(field!(Reading, window_last), 0);
}

pub fn start_chain<'f>(reading: Ptr<'f>, frame: Int<'f>) {
    reading.store(field!(Reading, step), step::FRAMES);
    reading.store(field!(Reading, frame), frame);
    reading.store(field!(Reading, steps), 0);
    reading.store(field!(Reading, landmark), 0);
}

/// Moves on to the frames of the `_PyCFrame` at this address.
pub fn enter_record<'f>(p: &Python<'_>, reading: Ptr<'f>, record: Int<'f>) {
    reading.store(field!(Reading, record), record);
    reading.store(field!(Reading, is_entry), 1);
    let outer = p.word(record + CFRAME_PREVIOUS);
    reading.store(field!(Reading, outer_record), outer);
    record.builder().if_(outer.ne(0), || {
        reading.store(field!(Reading, outer_frame), p.word(outer + CFRAME_FRAME))
    });
}

/// In 3.12, moves on from a `_PyCFrame` that the evaluator's prologue has yet to fill in, and which so has
/// no frames. Returns the innermost frame of the next one.
pub fn leave_unfilled_record<'f>(p: &Python<'_>, reading: Ptr<'f>) -> Int<'f> {
    let outer = reading.load(field!(Reading, outer_record));
    reading.store(field!(Reading, record), outer);
    reading.store(field!(Reading, outer_record), 0);
    p.word(outer)
}

/// Tests whether the sample has room only for a last record and an ending.
fn is_full<'f>(p: &Python<'_>, scratch: Ptr<'f>, reading: Ptr<'f>) -> Cond {
    let has_few_words = user_words(scratch).gt(p.g.config.user_words() - 4);
    reading.load(field!(Reading, room)).eq(0).or(has_few_words).unlikely()
}

/// Defines `finish_python(slot)`, which ends a chain that has used up all the turns of the loop.
pub fn define_finish(p: &Python<'_>) -> FuncId {
    p.function("finish_python", 0, |ScratchSlot { slot, scratch }, reading| {
        let (b, ending) = (slot.builder(), slot.builder().int(Ending::TooDeep as u8));
        b.if_(reading.load(field!(Reading, step)).eq(step::FRAMES), || {
            push_word(p.g, scratch, ending, ending)
        });
        b.ret(0);
    })
}

/// Defines `python_frame(slot)`, which passes one frame or record of the chain.
pub fn define_step(p: &Python<'_>) -> FuncId {
    let identify = code::define_identify(p);
    p.function("python_frame", 0, |claimed @ ScratchSlot { slot, scratch }, reading| {
        let (b, layout) = (slot.builder(), p.layout);
        let (ending, ended, record, has_record) = (b.var(0), b.label(), b.var(0), b.label());
        let end_if = |condition: Cond, why: Ending| {
            b.if_(condition.unlikely(), || {
                ending.set(why as u8);
                ended.jump();
            })
        };

        let address = reading.load(field!(Reading, frame));
        if layout.records == Records::CFrames {
            let outer = reading.load(field!(Reading, outer_record));
            end_if((outer | address).eq(0), Ending::Whole);
            end_if(outer.eq(0), Ending::Broken);
            // A record's frames end where those of the next one begin.
            b.if_(address.eq(reading.load(field!(Reading, outer_frame))).unlikely(), || {
                end_if(reading.load(field!(Reading, is_entry)).eq(0), Ending::Broken);
                record.set(reading.load(field!(Reading, record)));
                enter_record(p, reading, outer);
                has_record.jump();
            });
        } else {
            end_if(address.eq(0), Ending::Whole);
        }
        end_if(
            address.eq(0).or(address.eq(reading.load(field!(Reading, landmark)))),
            Ending::Broken,
        );
        let steps = reading.load(field!(Reading, steps)) + 1;
        reading.store(field!(Reading, steps), steps);
        b.if_((steps & (steps - 1)).eq(0), || reading.store(field!(Reading, landmark), address));

        let frame = copy_frame(p, reading, address, |failed| end_if(failed, Ending::Broken));
        reading.store(field!(Reading, frame), frame.load64(layout.frame.previous));
        if layout.records == Records::CFrames {
            reading.store(field!(Reading, is_entry), frame.load8(IS_ENTRY));
        } else if layout.records == Records::Shims {
            b.if_(frame.load8(layout.frame.state).ge(OWNER_SHIM).unlikely(), || {
                if layout.minor == 12 {
                    end_if(is_stale(p, reading), Ending::Broken);
                }
                record.set(address);
                has_record.jump();
            });
        }
        reading.store(field!(Reading, last_frame), address);
        match layout.records {
            Records::None => end_if(is_full(p, scratch, reading), Ending::TooDeep),
            _ => b.ret_if(is_full(p, scratch, reading), 0),
        }

        let value = code::look_up(p, claimed, reading, frame, identify);
        b.if_(value.eq(0).unlikely(), || {
            ending.set(reading.load(field!(Reading, failure)));
            ended.jump();
        });
        let instruction = instruction(p, frame);
        end_if((instruction + 1).gt(PythonFrame::MAX_INSTRUCTIONS), Ending::Broken);
        let word = b.var(value >> link::CODE_SHIFT << link::CODE_SHIFT | (instruction + 1));
        let state = layout.frame.state;
        match layout.minor {
            9 => b.if_(frame.load8(state).eq(0), || word.set(word | link::IS_IDLE)),
            10 => word.set(word | (!frame.load32(state) & link::IS_IDLE)),
            // CPython hides a frame that has not begun.
            _ => b.if_(instruction.slt(value.low32()).unlikely(), || {
                b.ret_if(frame.load8(state).ne(OWNER_GENERATOR), 0)
            }),
        }
        push_word(p.g, scratch, word.get(), word.get());
        reading.store(field!(Reading, room), reading.load(field!(Reading, room)) - 1);
        b.ret(0);

        has_record.place();
        // The address is left out of the hash, so that equal stacks of two threads are counted together.
        push_word(p.g, scratch, p.g.untagged(record.get()) | link::RECORD, b.int(link::RECORD));
        b.ret_if(!is_full(p, scratch, reading), 0);
        ending.set(Ending::TooDeep as u8);

        ended.place();
        if layout.minor == 12 {
            let is_at_start =
                ending.eq(Ending::Broken as u8).and(reading.load(field!(Reading, steps)).eq(1));
            b.if_(is_at_start.and(reading.load(field!(Reading, outer_record)).ne(0)), || {
                start_chain(reading, leave_unfilled_record(p, reading));
                b.ret(0);
            });
        }
        push_word(p.g, scratch, ending.get(), ending.get());
        let is_last = ending.ne(Ending::Whole as u8).or(is_full(p, scratch, reading));
        let is_last = is_last.or(reading.load(field!(Reading, has_one_interpreter)).ne(0));
        reading.store(field!(Reading, step), b.select(is_last, step::DONE, step::THREADS));
        b.ret(0);
    })
}

/// Tests whether a chain's first shim leads elsewhere than the `_PyCFrame` around its own does. 3.12 links
/// a `_PyCFrame` before it fills that in, and it may hold an old chain.
fn is_stale(p: &Python<'_>, reading: Ptr<'_>) -> Cond {
    let (b, cframe) = (reading.builder(), reading.load(field!(Reading, record)));
    let difference = b.var(0);
    b.if_(cframe.ne(0), || {
        reading.store(field!(Reading, record), 0);
        difference.set(
            p.word(p.word(cframe + CFRAME_PREVIOUS_3_12)) ^ reading.load(field!(Reading, frame)),
        );
    });
    difference.ne(0)
}

/// Returns a copy of the frame at `address`. `end_if` is given the condition that it can't be read.
///
/// From 3.11, a caller mostly lies just below its callee on a data stack. One read then brings all the
/// frames down to the start of the page.
fn copy_frame<'f>(
    p: &Python<'_>,
    reading: Ptr<'f>,
    address: Int<'f>,
    end_if: impl Fn(Cond),
) -> Ptr<'f> {
    let (b, frames, bytes) =
        (address.builder(), reading.at(field!(Reading, frames)), p.layout.frame_bytes());
    let read_alone = || end_if(p.read(frames + LONE_FRAME, bytes, address).ne(0));
    if p.layout.records == Records::None {
        read_alone();
        return frames + LONE_FRAME;
    }
    let (start, last) = (field!(Reading, window_start), field!(Reading, window_last));
    let offset = b.var(address & (PAGE - 1));
    b.if_(address.lt(reading.load(start)).or(address.gt(reading.load(last))).unlikely(), || {
        b.if_else(
            (reading.load(field!(Reading, last_frame)) - address).le(MAX_FRAME_DISTANCE),
            || {
                reading.store(start, address & -(PAGE as i64));
                reading.store(last, address);
                end_if(p.read(frames, offset + bytes, address & -(PAGE as i64)).ne(0));
            },
            || {
                read_alone();
                offset.set(LONE_FRAME);
            },
        )
    });
    frames + offset
}

/// Returns the index of a frame's instruction.
fn instruction<'f>(p: &Python<'_>, frame: Ptr<'f>) -> Int<'f> {
    let (b, fields) = (frame.builder(), p.layout.frame);
    if p.layout.records == Records::None {
        let index = frame.load32(fields.position).sign_extend(32);
        return if p.layout.minor == 9 { index.sar(1) } else { index };
    }
    let code = frame.load64(fields.code) & !REFERENCE_TAGS;
    let bytecode = b.var(code + p.layout.code.size);
    if let Some((index, copies)) = fields.copy_index.zip(p.layout.code.copies) {
        b.if_(frame.load32(index).ne(0), || {
            bytecode.set(p.word(p.word(code + copies) + frame.load32(index) * 8 + 8))
        });
    }
    (frame.load64(fields.position) - bytecode).sar(1)
}
