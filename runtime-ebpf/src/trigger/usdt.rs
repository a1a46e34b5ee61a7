//! Reads a probe's arguments, as described by its [`Spec`]. Uprobes, kprobes and tracepoints have
//! specs as USDT probes do, so the same code reads them all.

use std::mem::{offset_of, size_of};

use ehbpf_compiler::{Arch, Register};
use ehbpf_ir::{Field, Helper, Int, Ptr, field};

use crate::Map;
use crate::embed::results::Errno;
use crate::generator::Generator;
use crate::kernel::abi::Abi;
use crate::layout::{Argument, ContextField, MAX_ARGUMENTS, Spec};

/// Builds an attach cookie from a spec's id and the caller's own 32 bits.
pub fn cookie(spec: u32, own: u32) -> u64 {
    u64::from(spec) << 32 | u64::from(own)
}

pub(crate) fn spec_id(cookie: Int<'_>) -> Int<'_> {
    cookie >> 32
}

/// Returns the [`Spec`] that an attach cookie names.
pub(crate) fn spec<'f>(g: &Generator<'_>, cookie: Int<'f>) -> Ptr<'f> {
    // Use a mask, not a comparison, because old verifiers lose a bound when a value is copied or
    // spilled.
    let id = spec_id(cookie) & (g.config.sizes.specs - 1);
    cookie.builder().map_value(g.map(Map::Specs)) + id * size_of::<Spec>()
}

/// Returns the offset of a general register or the pc in a probe's context.
pub fn register_offset(arch: Arch, register: Register) -> u16 {
    Abi::of(arch).saved(register).offset as u16
}

/// Emits inline code that reads an argument into `value`, which is eight bytes on the BPF stack.
///
/// The result is 0 on success. Otherwise `value` is cleared, and the result is `-ESRCH` for no
/// spec, `-ENOENT` for no such argument, or `-EFAULT`. `context` is the program's context, and
/// `cookie` is its whole attach cookie.
pub(crate) fn read_argument<'f>(
    g: &Generator<'_>,
    context: Ptr<'f>,
    cookie: Int<'f>,
    number: Int<'f>,
    value: Ptr<'f>,
) -> Int<'f> {
    let b = context.builder();
    let status = b.var(Errno::ESRCH.result());
    value.store64(0, 0);
    b.block(|reading| {
        let id = spec_id(cookie);
        reading.break_if(id.eq(0).or(id.ge(g.config.sizes.specs)));
        status.set(Errno::ENOENT.result());
        reading.break_if(number.ge(MAX_ARGUMENTS));
        let argument = spec(g, cookie)
            + (number & (MAX_ARGUMENTS.next_power_of_two() - 1)) * size_of::<Argument>();
        let load =
            |field: Field| argument.load(Field::new(offset_of!(Spec, arguments), 0).then(field));
        reading.break_if(load(field!(Argument, bytes)).eq(0));

        let operand = |operand: Field| {
            let part = |field| load(operand.then(field));
            let bytes = part(field!(ContextField, bytes));
            value.store64(0, 0);
            // The verifier allows no load from a context at a variable offset.
            b.if_(bytes.ne(0), || {
                let address = context + part(field!(ContextField, offset));
                b.call(Helper::ProbeReadKernel, (value, length(bytes), address));
            });
            extend(value.load64(0), bytes, part(field!(ContextField, is_signed)))
        };
        let index = operand(field!(Argument, index)) << (load(field!(Argument, shift)) & 63);
        let sum = operand(field!(Argument, base)) + index + load(field!(Argument, displacement));
        value.store64(0, sum);
        status.set(0);
        let bytes = load(field!(Argument, bytes));
        b.switch(load(field!(Argument, place)), |place| {
            let read = |helper, at| status.set(b.call(helper, (value, length(bytes), at)));
            place.case(Argument::USER_MEMORY, || read(Helper::ProbeReadUser, g.untagged(sum)));
            place.case(Argument::KERNEL_MEMORY, || read(Helper::ProbeReadKernel, sum));
        });
        value.store64(0, extend(value.load64(0), bytes, load(field!(Argument, is_signed))));
    });
    status.get()
}

/// Forces a size into `1..=8` in a way that the verifier can see.
fn length(bytes: Int<'_>) -> Int<'_> {
    ((bytes - 1) & 7) + 1
}

fn extend<'f>(value: Int<'f>, bytes: Int<'f>, is_signed: Int<'f>) -> Int<'f> {
    let unused = (bytes * -8) & 63;
    let high = value << unused;
    value.builder().select(is_signed.ne(0), high.sar(unused), high >> unused)
}
