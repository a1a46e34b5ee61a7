//! The walker program, which handles one sample or probe hit: it filters, walks the stack, and then
//! counts it or sends a snapshot.

use ehbpf_compiler::Incomplete;
use ehbpf_ir::{FuncId, Helper, ProgramType, Ptr, field};

use crate::Trigger;
use crate::generator::scratch::{Scratch, progress};
use crate::generator::slot::{self, NO_SLOT, Slots};
use crate::generator::{Generator, ScratchSlot};
use crate::layout::{Control, KERNEL_FRAMES};
use crate::record::count::{Counter, kernel_frames_address, mix};
use crate::record::{command_line, snapshot};
use crate::trigger::returns::ReturnTracker;
use crate::trigger::{clock, hit};
use crate::walk::Unwind;
use crate::walk::chunk::ChunkDispatch;

pub fn define(g: &Generator<'_>, trigger: Trigger) {
    let (slots, unwind, counter) = (Slots::define(g), Unwind::define(g), Counter::define(g));
    let finish = define_finish(g, &unwind, counter.count);
    let (dispatch, returns) = (ChunkDispatch::define(g), ReturnTracker::define(g));

    g.module.program(trigger.walker(), trigger.program_type(), |b, context| {
        if trigger.program_type() == ProgramType::Kprobe {
            // From Linux 6.13, a program with no tail call may get a per-CPU stack, which threads
            // that are preempted in a uprobe would share. This tail call prevents that, and always
            // fails.
            b.tail_call(context, g.map(g.config.programs_of(trigger)), i32::MAX);
        }
        let (slot, progress) = (b.var(0), b.var(0));
        b.block(|begun| {
            if dispatch.is_some() {
                let own = slot::own(g, b);
                slot.set(own.slot);
                progress.set(own.scratch.load(field!(Scratch, walk.progress)));
                ChunkDispatch::on_return(context, own.scratch, || begun.break_());
            }
            let hit = hit::filter_or_return(g, trigger, context, slots, counter, returns);
            slot.set(slots.claim(g, b));
            if g.config.may_nest() {
                b.if_(slot.eq(NO_SLOT).unlikely(), || {
                    g.count_unattributed(hit.probe, hit.samples, hit.weight);
                    b.ret(trigger.result());
                });
            }
            let claimed @ ScratchSlot { scratch, .. } = g.slot_or_return(slot.get());
            scratch.store(field!(Scratch, sample.slot), claimed.slot);
            if g.config.may_nest() {
                scratch.store(field!(Scratch, sample.probe), hit.probe);
                scratch.store(field!(Scratch, sample.weight), hit.weight);
                scratch.store(field!(Scratch, return_address), hit.return_address);
            }
            clock::begin(g, context, claimed, counter.count);
            hit::store_samples(g, trigger, &hit, scratch);
            progress.set(unwind.begin(g, Some(context), claimed));
            if let Some(dispatch) = &dispatch {
                // Chunks can use only their CPU's own slot, so a walk in a spare slot skips them.
                begun.break_if(progress.ne(progress::WALKING).or(slot.ne(slot::own(g, b).slot)));
                unwind.save_registers(g, Some(context), claimed);
                dispatch.enter_chunk(g, context, claimed);
            }
        });
        let claimed @ ScratchSlot { slot, scratch } = g.slot_or_return(slot.get());
        unwind.run(g, Some(context), claimed, progress);
        b.call(finish, (context, slot));
        if dispatch.is_some() {
            ChunkDispatch::tally(scratch);
        }
        hit::after_walk(g, trigger, scratch);
        slot::release(scratch);
        b.ret(trigger.result());
    });
}

/// Defines `finish(context, slot)`, which counts the stack, or sends a snapshot for user space to
/// walk. Afterwards `SampleHeader::hash` identifies the stack to user space, or is 0 if it couldn't
/// be sent.
fn define_finish(g: &Generator<'_>, unwind: &Unwind, count: FuncId) -> FuncId {
    let (weigh, note_command_line) = (clock::define_weigh(g), command_line::define_note(g));
    let snapshot = snapshot::define(g, unwind.memory, weigh);
    g.context_function("finish", |b, context, claimed @ ScratchSlot { slot, scratch }| {
        let status = scratch.load(field!(Scratch, walk.progress));
        scratch.store(field!(Scratch, sample.status), status);
        note_command_line.into_iter().for_each(|note| _ = b.call(note, (slot,)));
        b.if_(status.eq(Incomplete::NotReady as u32).unlikely(), || {
            let seed = || g.control(b).load(field!(Control, seed));
            if g.config.has_deferred_weight() {
                let unique = mix(mix(seed(), slot), scratch.load(field!(Scratch, tally.activity)));
                scratch.store(field!(Scratch, sample.hash), unique | 1);
            }
            b.ret_if(b.call(snapshot, (context, slot)).eq(0), 0);
            scratch.store(field!(Scratch, sample.status), Incomplete::NoRoom as u32);
            scratch.store(field!(Scratch, walk.depth), 0);
            scratch.store(field!(Scratch, walk.hash), seed());
        });
        scratch
            .store(field!(Scratch, sample.user_frames), scratch.load(field!(Scratch, walk.depth)));
        take_kernel_frames(g, context, scratch);
        weigh
            .into_iter()
            .for_each(|weigh| _ = b.call(weigh, (slot, u32::from(!g.config.cross_check))));
        b.call(count, (slot,));

        if g.config.cross_check {
            b.ret_if(scratch.load(field!(Scratch, walk.depth)).eq(0), 0);
            unwind.save_registers(g, Some(context), claimed);
            b.call(snapshot, (context, slot));
        }
        b.ret(0);
    })
}

/// Stores the kernel stack after the sample's user frames.
pub fn take_kernel_frames<'f>(g: &Generator<'_>, context: Ptr<'f>, scratch: Ptr<'f>) {
    let b = context.builder();
    let frames = b.var(0);
    b.if_(hit::is_in_kernel(g, context), || {
        let bytes = b.call(
            Helper::GetStack,
            (context, kernel_frames_address(g, scratch), KERNEL_FRAMES * 8, 0),
        );
        b.if_(bytes.sgt(0), || frames.set(bytes >> 3));
    });
    scratch.store(field!(Scratch, sample.kernel_frames), frames);
}
