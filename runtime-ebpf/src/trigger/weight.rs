//! Reads the weight of a probe hit. A value that is unreadable, negative or ambiguous adds no
//! weight, and is counted in `ProbeCounts` instead.

use ehbpf_ir::{Field, Int, Ptr, field};

use crate::generator::Generator;
use crate::layout::{Control, Spec};
use crate::trigger::usdt;

/// Returns `hits` times the first argument of the spec that `cookie` names.
pub fn read<'f>(g: &Generator<'_>, context: Ptr<'f>, cookie: Int<'f>, hits: Int<'f>) -> Int<'f> {
    let b = context.builder();
    let status = usdt::read_argument(g, context, cookie, b.int(0), b.temp_word());
    let (value, spec, weight) = (b.temp_word().load64(0), usdt::spec(g, cookie), b.var(0));
    let count = |reason: Field| g.control(b).atomic_add(reason, hits);
    let into_ambiguous = value - spec.load(field!(Spec, ambiguous.start));
    b.switch(status, |hit| {
        hit.when(status.ne(0), || count(field!(Control, probes.unread_weights)));
        hit.when(value.slt(0), || count(field!(Control, probes.negative_weights)));
        hit.when(into_ambiguous.lt(spec.load(field!(Spec, ambiguous.length))), || {
            count(field!(Control, probes.doubtful_weights))
        });
        weight.set(value * hits);
    });
    weight.get()
}
