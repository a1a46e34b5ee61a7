//! Works out which of a perf event's probed instructions was hit.
//!
//! The kernel has one attach cookie for a whole event. But each event has to be opened on every
//! thread of the target, and closing it takes an RCU grace period, so all the probes in a file
//! share one event.

use std::mem::size_of;

use ehbpf_ir::{Helper, Int, Ptr, field};

use crate::Map;
use crate::generator::Generator;
use crate::kernel::{current_task, member, read_kernel};
use crate::layout::SiteKey;

/// Returns the bits of the hit site's `AllocatorSignature`. Emits a return from the program if user
/// space hasn't registered the site yet.
pub(super) fn signature<'f>(g: &Generator<'_>, context: Ptr<'f>) -> Int<'f> {
    let b = context.builder();
    let key = b.slot(size_of::<SiteKey>());
    key.store(field!(SiteKey, event), b.call(Helper::GetAttachCookie, (context,)));
    // While a uprobe handler runs, `utask->vaddr` points to a struct whose first field is the
    // probe's `trace_uprobe`.
    let dispatch = g.follow(current_task(b), [member!(task_uprobes), member!(uprobes_probed)]);
    key.store(
        field!(SiteKey, offset),
        g.follow(read_kernel(dispatch, 0), [member!(uprobe_offset)]),
    );
    let found = b.lookup(g.map(Map::Sites), key);
    b.ret_if(found.is_null(), 0);
    found.load64(0)
}
