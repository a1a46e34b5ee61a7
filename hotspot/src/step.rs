//! The step out of a frame in the code cache, in user space. BPF takes the same steps.

use ehbpf_compiler::jit::{self, CodeSource, JitFrame, JitRule, LINE_BYTES, RuntimeRule};
use ehbpf_compiler::{Arch, FrameAddress};

use crate::code_cache::{Blob, CodeCache};
use crate::frame::*;
use crate::interpreter::InterpretedFrame;
use crate::{Identity, Jvm};

const ARCH: Arch = Arch::X86_64;
/// An epilogue has fewer instructions than this, with those of the stub that its poll may jump to.
const MAX_EPILOGUE: u64 = 16;

const FRAMELESS: JitRule = JitRule {
    sp_offset: 8,
    return_address: 0,
    saved_sp: 0,
    saved: [JitRule::UNCHANGED; _],
    base: ARCH.sp().0,
    flags: 0,
};
const INTERPRETED: JitRule = JitRule {
    saved_sp: CALLER_SP,
    sp_offset: 0,
    flags: JitRule::SP_FROM_SAVED_SP,
    ..JitRule::frame_pointer(ARCH)
};

type Stack<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;

pub struct Step {
    /// The frame's address. If it has been deoptimized, this is the one from before that.
    pub address: FrameAddress,
    pub identity: Identity,
    /// If this is `None`, the rule must come from the machine code alone.
    pub rule: Option<RuntimeRule>,
}

impl Jvm {
    /// Returns what a frame runs and how to leave it, if it is in the code cache. May correct its sp.
    /// `callee` is the frame before, if that was in the code cache too.
    pub fn step(
        &mut self,
        frame: &mut JitFrame,
        callee: Option<(FrameAddress, Identity)>,
        stack: Stack<'_>,
        code: &mut dyn CodeSource,
    ) -> Option<Step> {
        let pc = frame.registers.pc();
        let cache = self.cache().filter(|cache| cache.contains(pc))?;
        let address =
            if frame.is_pc_exact { FrameAddress::Pc(pc) } else { FrameAddress::Return(pc) };
        let step = |identity, rule| Some(Step { address, identity, rule });
        let by_frame = |identity| step(identity, Some(RuntimeRule::ForThisWalk(INTERPRETED)));
        if cache.interpreter.contains(&pc) {
            let outer = InterpretedFrame::read(frame, stack, &cache);
            let has_java_callee = callee.is_some_and(|(_, identity)| identity != Identity::Stub);
            return match outer.filter(|outer| has_java_callee || outer.is_innermost(frame)) {
                Some(own) => by_frame(own.identity(frame)),
                None => step(Identity::Stub, Some(rule_of_entry(frame, stack, &cache))),
            };
        }
        if address == FrameAddress::Return(cache.call_stub_return) {
            return step(
                Identity::Stub,
                Some(RuntimeRule::ForThisWalk(JitRule {
                    flags: 0,
                    ..JitRule::frame_pointer(ARCH)
                })),
            );
        }
        let Some(blob) = self.blob(pc) else { return step(Identity::Stub, None) };
        if blob.compile_id.is_none()
            && let Some(caller) = InterpretedFrame::read(frame, stack, &cache)
            && caller.has_called_adapter(frame)
        {
            return by_frame(caller.identity(frame));
        }
        let is_entry = |(at, identity): (FrameAddress, _)| {
            identity == Identity::Stub && cache.interpreter.contains(&at.lookup_address())
        };
        if !frame.is_sp_exact || callee.is_some_and(is_entry) {
            recover_sp(frame);
        }
        let rule = self.rule_of_blob(&blob, frame, stack, code, &cache);
        let Some(id) = blob.compile_id else { return step(Identity::Stub, rule) };
        let is_deoptimized =
            self.layout.blob.deoptimized.iter().any(|it| it.of(blob.address, &blob.header) == pc);
        let place = frame
            .registers
            .sp()
            .wrapping_add_signed(self.layout.blob.original_pc.signed(&blob.header));
        let original = (is_deoptimized && !frame.is_pc_exact).then(|| stack(place)).flatten();
        let identity = Identity::Compiled { id, is_guessed: false };
        Some(Step { address: original.map_or(address, FrameAddress::Return), identity, rule })
    }

    fn rule_of_blob(
        &self,
        blob: &Blob,
        frame: &JitFrame,
        stack: Stack<'_>,
        code: &mut dyn CodeSource,
        cache: &CodeCache,
    ) -> Option<RuntimeRule> {
        let (pc, sp) = (frame.registers.pc(), frame.registers.sp());
        let name = blob.compile_id.is_none().then(|| self.blob_name(blob));
        let name = name.flatten().unwrap_or_default();
        if name.contains("adapters") {
            let analysed =
                frame.is_pc_exact.then(|| jit::rule_in_adapter(ARCH, pc, BYTECODE_REGISTER, code));
            return Some(
                analysed.flatten().map_or(RuntimeRule::NotByFramePointer, |(rule, lines)| {
                    RuntimeRule::ForAddress(rule, lines)
                }),
            );
        }
        if frame.is_pc_exact {
            // A method handle's intrinsic and the stubs of virtual calls only jump.
            if name.starts_with("vtable") || blob.compile_id.is_some() && blob.frame_bytes == 0 {
                return Some(RuntimeRule::ForAddress(FRAMELESS, Vec::new()));
            }
            blob.compile_id?;
            let stubs = self.layout.blob.stubs.of(blob.address, &blob.header);
            if pc >= stubs {
                let is_called = (blob.code..stubs).contains(&stack(sp)?);
                let size = Some(blob.frame_bytes + 8).filter(|_| is_called)?;
                return Some(RuntimeRule::ForThisWalk(whole(size)));
            }
            let analysed = match blob.body.is_some_and(|body| body <= pc) {
                true => rule_of_epilogue(blob, pc, code),
                false => Some(jit::rule_in_prologue(ARCH, blob.code, pc, code)?),
            };
            if let Some((rule, lines)) = analysed {
                return Some(RuntimeRule::ForAddress(rule, lines));
            }
        } else if blob.frame_bytes == 0 && !jit::follows_call(code, ARCH, pc) {
            // This is the barrier beyond which a virtual thread's frames are in the heap.
            return Some(RuntimeRule::ForAddress(JitRule::MISSING_RULE, Vec::new()));
        } else if code
            .line(pc & !(LINE_BYTES - 1))
            .is_some_and(|line| line[(pc % LINE_BYTES) as usize] & POP_MASK == POP)
        {
            return None;
        }
        let size = Some(blob.frame_bytes).filter(|&size| size != 0 && frame.is_sp_exact)?;
        cache
            .contains(stack(sp.wrapping_add(size - 8))?)
            .then(|| RuntimeRule::ForThisWalk(whole(size)))
    }

    /// Returns the rule of a running method that BPF has wrongly taken to have its whole frame.
    pub fn refute_guess(
        &mut self,
        pc: u64,
        code: &mut dyn CodeSource,
    ) -> Option<(JitRule, Vec<u64>)> {
        rule_of_epilogue(&self.blob(pc)?, pc, code)
    }
}

/// Returns the rule at `pc` and its lines of code, if an epilogue has popped a part of the frame.
fn rule_of_epilogue(
    blob: &Blob,
    pc: u64,
    code: &mut dyn CodeSource,
) -> Option<(JitRule, Vec<u64>)> {
    let is_popped = |(rule, _): &(JitRule, _)| {
        rule.base == ARCH.sp().0 && i64::from(rule.return_address) + 8 < blob.frame_bytes as i64
    };
    jit::rule_in_epilogue(ARCH, pc, code, MAX_EPILOGUE).filter(is_popped)
}

/// Returns the rule of a whole frame. Compiled code uses rbp freely, but an interpreted caller needs it.
fn whole(size: u64) -> JitRule {
    let size = size as i32;
    let mut rule = JitRule {
        sp_offset: size,
        return_address: size - 8,
        saved: [JitRule::LOST; _],
        ..FRAMELESS
    };
    rule.saved[0] = (size / 8 - 2) as i16;
    rule
}

/// Returns the caller's stack pointer, if its register still has that.
fn held_sp(frame: &JitFrame) -> Option<u64> {
    let is_above = |sp: &u64| sp.wrapping_sub(frame.registers.sp()) <= MAX_FRAME_BYTES;
    frame.registers.get(BYTECODE_REGISTER).filter(is_above)
}

/// An adapter moves the stack pointer, and so does the interpreter before it builds a frame.
fn recover_sp(frame: &mut JitFrame) {
    if let Some(sp) = held_sp(frame) {
        frame.registers.set(ARCH.sp(), sp);
        frame.is_sp_exact = true;
    }
}

/// Returns the rule for the interpreter while it has no whole frame.
fn rule_of_entry(frame: &JitFrame, stack: Stack<'_>, cache: &CodeCache) -> RuntimeRule {
    let mut while_building = || {
        let fp = frame.registers.get(ARCH.fp()).filter(|_| frame.is_pc_exact)?;
        let pushed = fp.wrapping_sub(frame.registers.sp());
        let caller_sp = held_sp(frame)
            .or_else(|| stack(fp.wrapping_add_signed(CALLER_SP.into())).filter(|_| pushed > 0))?;
        let is_own = pushed <= MONITORS.unsigned_abs().into()
            && caller_sp.wrapping_sub(fp).wrapping_sub(MIN_CALLER_SP) <= MAX_FRAME_BYTES
            && cache.contains(stack(fp.wrapping_add(8))?);
        let mut by_register = JitRule { saved: FRAMELESS.saved, ..JitRule::frame_pointer(ARCH) };
        by_register.saved[0] = 0;
        is_own.then_some(if pushed == 0 { by_register } else { INTERPRETED })
    };
    while_building()
        .map_or(RuntimeRule::NotByFramePointer, |rule| RuntimeRule::ForAddress(rule, Vec::new()))
}
