//! Tells which of an event's instructions was hit.
//!
//! The kernel has one attach cookie for a whole event. But each event costs a perf event on every
//! thread of the target, and a grace period at the end, so all the probes in a file share one.

use std::mem::size_of;

use ehbpf_ir::{Helper, Int, Ptr, field};

use crate::Map;
use crate::generator::Generator;
use crate::kernel::{current_task, member, read_kernel};
use crate::layout::SiteKey;

/// The bits of the site's `Signature`. Returns from the program if user space has yet to give it one.
pub(super) fn signature<'f>(g: &Generator<'_>, context: Ptr<'f>) -> Int<'f> {
    let b = context.builder();
    let key = b.slot(size_of::<SiteKey>());
    key.store(field!(SiteKey, event), b.call(Helper::GetAttachCookie, (context,)));
    // While a handler runs, `vaddr` points to a struct that starts with its `trace_uprobe`.
    let dispatch = g.follow(current_task(b), [member!(task_uprobes), member!(uprobes_probed)]);
    key.store(
        field!(SiteKey, offset),
        g.follow(read_kernel(dispatch, 0), [member!(uprobe_offset)]),
    );
    let found = b.lookup(g.map(Map::Sites), key);
    b.ret_if(found.is_null(), 0);
    found.load64(0)
}
