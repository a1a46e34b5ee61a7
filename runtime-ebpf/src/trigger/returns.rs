//! Matches each return of a probed function to its call, without changing any return address.
//!
//! There are plain uprobes on the function's first instruction, its tail calls and its returns, and
//! on those of the functions that it tail-calls. At all of them the stack pointer has the value
//! that it had on entry, so it identifies the call. A call that ends in any other way stays in the
//! map until another call at the same stack position replaces it.

use std::mem::size_of;

use ehbpf_ir::{Builder, FuncId, Helper, Int, Linkage, Param, Ptr, Var, field};

use crate::generator::Generator;
use crate::generator::scratch::Scratch;
use crate::kernel::{member, read_user};
use crate::layout::{CallStep, Control, Cookie, MAX_PROBES};
use crate::trigger::usdt;
use crate::walk::begin::task_registers;
use crate::walk::uprobes::define_real_return;
use crate::{Config, Map, Trigger};

/// The key in the `entered` map. It doesn't include the thread, since a coroutine may return on a
/// different one.
#[repr(C)]
pub struct CallKey {
    process: u32,
    probe: u32,
    /// The address of Go's `g`, or 0.
    goroutine: u64,
    /// The stack pointer. A goroutine's stack may move, so there it is the distance from the
    /// stack's top.
    sp: u64,
}

/// The value in `entered`: a call that has yet to return.
#[repr(C)]
pub struct Entered {
    return_address: u64,
    /// The result of `bpf_get_current_pid_tgid` in the calling thread.
    thread: u64,
    /// The number of calls that one return will end. It is more than 1 if probed functions have
    /// tail-called each other.
    calls: u32,
    /// How many of those were made by the parent, before it forked this process.
    inherited: u32,
    /// The id of the spec that says how to read the result.
    spec: u32,
    /// [`CallStep::JUMPS`] or [`CallStep::LOOPS`] while the call is jumping between functions, and
    /// otherwise 0.
    jump: u32,
}

/// The probe number in the key that marks a process as having made probed calls.
const ANY_PROBE: usize = MAX_PROBES;
const MAX_CALLS: u32 = 1 << 17;
/// In an LRU map, each CPU may reserve up to 128 free entries for itself.
const CALLS_PER_CPU: u32 = 256;

impl Config {
    /// Returns the capacity of the `entered` map. When it is full, the oldest call is evicted.
    pub(crate) fn max_entered(&self) -> u32 {
        let wanted = (16 * self.sizes.processes).min(MAX_CALLS).max(CALLS_PER_CPU * self.cpus);
        if self.follows_calls { wanted } else { 1 }
    }
}

/// What a probe's hit stands for.
pub struct Returned<'f> {
    /// How many hits to count. One return may end several calls.
    pub hits: Int<'f>,
    /// An attach cookie whose high half names the spec to read the weight with.
    pub cookie: Int<'f>,
    /// Where the function returns to, or 0 if the probe is no uretprobe.
    pub address: Int<'f>,
}

#[derive(Clone, Copy)]
pub struct ReturnTracker {
    return_address: FuncId,
    take_step: FuncId,
}

impl ReturnTracker {
    /// Defines the BPF functions that track calls. Returns `None` if the trigger has no uretprobe.
    pub fn define(g: &Generator<'_>) -> Option<Self> {
        is_wanted(g).then(|| {
            let return_address = define_return_address(g);
            Self { return_address, take_step: define_take_step(g, return_address) }
        })
    }

    /// Describes a probe hit. For an instruction that is part of a uretprobe, it updates the
    /// tracked call, and emits a return from the program unless a probed call is returning.
    pub fn hit_or_return(returns: Option<Self>, cookie: Int<'_>) -> Returned<'_> {
        let b = cookie.builder();
        let (hits, with_spec, address) = (b.var(1), b.var(cookie), b.var(0));
        if let Some(returns) = returns {
            b.if_(Cookie::step(cookie).ne(0), || {
                with_spec.set(b.call(returns.take_step, (cookie,)));
                hits.set(with_spec.low32());
                b.ret_if(hits.eq(0), Trigger::Probe.result());
                address.set(b.call(returns.return_address, ()));
            });
        }
        Returned { hits: hits.get(), cookie: with_spec.get(), address: address.get() }
    }
}

/// At a uretprobe, moves `pc` to the call instruction in the caller, as if the function had already
/// returned.
pub fn start_in_caller<'f>(g: &Generator<'_>, scratch: Ptr<'f>, pc: Var<'f>) {
    if is_wanted(g) {
        let address = scratch.load(field!(Scratch, return_address));
        scratch.builder().if_(address.ne(0), || pc.set(address - 1));
    }
}

/// Adjusts the thread's stack pointer to match [`start_in_caller`].
pub fn first_sp<'f>(g: &Generator<'_>, scratch: Ptr<'f>, sp: Int<'f>) -> Int<'f> {
    if !is_wanted(g) {
        return sp;
    }
    let is_return = scratch.load(field!(Scratch, return_address)).ne(0);
    scratch.builder().select(is_return, sp + g.abi().return_address_bytes, sp)
}

fn is_wanted(g: &Generator<'_>) -> bool {
    g.config.follows_calls && g.trigger == Some(Trigger::Probe)
}

/// Defines `return_address()`, which returns the return address of a function that has no frame on
/// the stack, or 0 if it can't be read.
fn define_return_address(g: &Generator<'_>) -> FuncId {
    let real_return = define_real_return(g, "real_return_of_call");
    g.function("return_address", 0, |b| {
        let (abi, arch, registers) = (g.abi(), g.config.arch, task_registers(b));
        let sp = g.untagged(registers.load(abi.saved(arch.sp())));
        let address = match arch.link() {
            Some(link) => g.stripped(registers.load(abi.saved(link))),
            None => read_user(sp),
        };
        // Another tool may have a uretprobe on the function.
        b.ret(g.stripped(b.call(real_return, (address, sp + abi.return_address_bytes))));
    })
}

/// Defines `take_step(cookie)`, which updates the tracked call at one probed instruction. When
/// probed calls return, its result is their number, with their spec's id in the high half.
/// Otherwise it is 0.
fn define_take_step(g: &Generator<'_>, return_address: FuncId) -> FuncId {
    g.function("take_step", 1, |b| {
        let (cookie, map) = (b.param(0), g.map(Map::Entered));
        let does = |step: CallStep| Cookie::step(cookie).any_bits(step.bits());
        let (address, key) = (b.call(return_address, ()), call_key(g, cookie));
        let call = b.slot(size_of::<Entered>());
        call.zero(size_of::<Entered>());
        let found = b.lookup(map, key);
        b.if_else(
            found.is_null(),
            || b.ret_if(!does(CallStep::BEGINS), 0),
            || call.copy_from(found, size_of::<Entered>()),
        );

        // If the entry is for a different call, that call ended unseen and is discarded.
        let (calls, jump) = (field!(Entered, calls), field!(Entered, jump));
        let is_entry = || does(CallStep::BEGINS | CallStep::CONTINUES);
        let has_jumped_here = does(CallStep::CONTINUES).and(call.load(jump).ne(0));
        let is_other = call.load(field!(Entered, return_address)).ne(address);
        b.if_(is_other.or(is_entry().and(!has_jumped_here)), || call.zero(size_of::<Entered>()));

        b.if_(does(CallStep::BEGINS).and(call.load(jump).ne(CallStep::LOOPS.bits())), || {
            call.store(field!(Entered, return_address), address);
            call.store(field!(Entered, thread), b.call(Helper::GetCurrentPidTgid, ()));
            call.store(calls, call.load(calls) + 1);
            call.store(field!(Entered, spec), usdt::spec_id(cookie));
            g.control(b).atomic_add(field!(Control, probes.calls), 1);
            mark_process(g, key.load(field!(CallKey, process)));
        });
        call.store(jump, Cookie::step(cookie) & (CallStep::JUMPS | CallStep::LOOPS).bits());
        b.if_(call.load(calls).ne(0).and(!does(CallStep::RETURNS)), || {
            b.call(Helper::MapUpdateElem, (map, key, call, 0));
            b.ret(0);
        });

        b.call(Helper::MapDeleteElem, (map, key));
        b.ret_if(address.eq(0), 0);
        let own = call.load(calls) - call.load(field!(Entered, inherited));
        g.control(b).atomic_add(field!(Control, probes.returns), own);
        b.ret(call.load(field!(Entered, spec)) << 32 | call.load(calls));
    })
}

fn call_key<'f>(g: &Generator<'_>, cookie: Int<'f>) -> Ptr<'f> {
    let (b, abi) = (cookie.builder(), g.abi());
    let (key, registers) = (b.slot(size_of::<CallKey>()), task_registers(b));
    let sp = registers.load(abi.saved(g.config.arch.sp()));
    key.store(field!(CallKey, process), b.call(Helper::GetCurrentPidTgid, ()) >> 32);
    key.store(field!(CallKey, probe), Cookie::probe(cookie));
    key.store(field!(CallKey, goroutine), 0);
    key.store(field!(CallKey, sp), sp);
    b.if_(Cookie::step(cookie).any_bits(CallStep::IN_GO.bits()), || {
        // Go's `g` starts with the bounds of its stack. Check them, because the Go runtime also
        // runs code on other stacks.
        let goroutine = registers.load(abi.saved(abi.goroutine));
        let (low, high) = (read_user(goroutine), read_user(goroutine + 8));
        b.if_(low.le(sp).and(sp.lt(high)), || {
            key.store(field!(CallKey, goroutine), goroutine);
            key.store(field!(CallKey, sp), high - sp);
        });
    });
    key
}

fn process_key(process: Int<'_>) -> Ptr<'_> {
    let key = process.builder().slot(size_of::<CallKey>());
    key.zero(size_of::<CallKey>());
    key.store(field!(CallKey, process), process);
    key.store(field!(CallKey, probe), ANY_PROBE);
    key
}

/// Marks a process as having made probed calls, so that forks of other processes needn't search the
/// map.
fn mark_process(g: &Generator<'_>, process: Int<'_>) {
    let (b, map, key) = (process.builder(), g.map(Map::Entered), process_key(process));
    b.if_(b.lookup(map, key).is_null(), || {
        let nothing = b.slot(size_of::<Entered>());
        nothing.zero(size_of::<Entered>());
        b.call(Helper::MapUpdateElem, (map, key, nothing, 0));
    });
}

/// Copies the current thread's pending calls to `child`, the task that it has just forked, which
/// will return from them too.
pub fn note_fork(g: &Generator<'_>, child: Int<'_>) {
    if !g.config.follows_calls {
        return;
    }
    let (b, map) = (child.builder(), g.map(Map::Entered));
    let parameters = [Param::Ptr; 4];
    let copy = g.module.function("inherit_call", Linkage::Static, &parameters, |b| {
        inherit_call(g, b, b.ptr_param(1), b.ptr_param(2), b.ptr_param(3).load64(0));
        b.ret(0);
    });
    let parent = b.call(Helper::GetCurrentPidTgid, ()) >> 32;
    b.if_(!b.lookup(map, process_key(parent)).is_null(), || {
        let process = b.slot(8);
        process.store64(0, g.follow(child, [member!(task_tgid)]).low32());
        b.call(Helper::ForEachMapElem, (map, copy, process, 0));
    });
}

fn inherit_call<'f>(
    g: &Generator<'_>,
    b: &'f Builder<'f>,
    key: Ptr<'f>,
    call: Ptr<'f>,
    child: Int<'f>,
) {
    b.ret_if(call.load(field!(Entered, thread)).ne(b.call(Helper::GetCurrentPidTgid, ())), 0);
    let (new_key, new_call) = (b.slot(size_of::<CallKey>()), b.slot(size_of::<Entered>()));
    new_key.copy_from(key, size_of::<CallKey>());
    new_key.store(field!(CallKey, process), child);
    new_call.copy_from(call, size_of::<Entered>());
    new_call.store(field!(Entered, thread), child << 32 | child);
    new_call.store(field!(Entered, inherited), new_call.load(field!(Entered, calls)));
    b.call(Helper::MapUpdateElem, (g.map(Map::Entered), new_key, new_call, 0));
    mark_process(g, child);
}

#[cfg(test)]
mod tests {
    use ehbpf_compiler::Arch;
    use ehbpf_ir::bpf;

    use crate::{Config, SampleWeight, Trigger, embed, fixed_programs, walker};

    #[test]
    fn the_programs_compile_for_both_machines() {
        for arch in [Arch::X86_64, Arch::Aarch64] {
            let config = Config {
                arch,
                triggers: vec![Trigger::Probe],
                weight: Some(SampleWeight::Argument),
                follows_calls: true,
                is_portable: false,
                ..embed::config(1 << 20, 127, 2)
            };
            for module in [fixed_programs(&config), walker(&config, Trigger::Probe)] {
                assert!(module.to_string().contains("call MapUpdateElem"));
                bpf::object(&module).unwrap();
            }
        }
    }
}
