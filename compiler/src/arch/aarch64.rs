//! aarch64's registers, numbered as in Arm's DWARF supplement.

use super::{Description, FrameEdge};
use crate::rule::Register;

/// The general register `x<number>`, up to x30.
pub const fn x(number: u8) -> Register {
    assert!(number <= 30, "there are 31 general registers");
    Register(number)
}

/// The frame pointer.
pub const X29: Register = x(29);
/// The link register, and the usual column of the return address.
pub const X30: Register = x(30);
/// The stack pointer.
pub const SP: Register = Register(31);
/// The program counter.
pub const PC: Register = Register(32);
/// The thread pointer, `TPIDR_EL0`.
pub const TPIDR: Register = Register(36);
/// The length of an SVE vector, in units of 8 bytes.
pub const VG: Register = Register(46);

pub(super) const DESCRIPTION: Description = Description {
    name: "aarch64",
    register_names: &[
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26",
        "x27", "x28", "x29", "x30", "sp", "pc",
    ],
    special: &[(TPIDR, "tpidr_el0"), (VG, "vg")],
    sp: SP,
    fp: X29,
    link: Some(X30),
    callee_saved: &[X29, x(19), x(20), x(21), x(22), x(23), x(24), x(25), x(26), x(27), x(28)],
    instruction_shift: 2,
    tag_mask: 0xff << 56,
    pointer_auth_mask: 0x7f << 48,
    frame_edges: &[
        // paciasp, autiasp, pacibsp, autibsp; bti c
        edge(0xd503_233f, 0xc0),
        edge(0xd503_245f, 0),
        // stp x29, x30, [sp, #N], with or without `!`; add x29, sp, #N
        edge(0xa900_7bfd, 0x00bf_8000),
        edge(0x9100_03fd, 0x003f_fc00),
        // ret; retaa, retab
        edge(0xd65f_03c0, 0),
        edge(0xd65f_0bff, 0x400),
    ],
};

/// Returns a pattern that matches `instruction`, ignoring the bits in `open`.
const fn edge(instruction: u32, open: u32) -> FrameEdge {
    FrameEdge { bytes: instruction as u64, mask: !open as u64, cfa_offset: 0 }
}
