//! Each mistake and each limit gets its own message.

use ehbpf_ir::bpf;
use ehbpf_ir::{Builder, Field, Helper, Linkage, MapDef, Module, Param};

#[track_caller]
fn refuses(message: &str, body: impl for<'f> FnOnce(&'f Builder<'f>)) {
    let module = Module::new();
    module.function("f", Linkage::Static, &[Param::Int], body);
    let error = bpf::object(&module).expect_err(message).to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn control_flow() {
    refuses("can end without a return", |b| b.ret_if(b.param(0).eq(0), 0));
    refuses("never placed", |b| b.label().jump());
    refuses("placed twice", |b| {
        let label = b.label();
        label.place();
        label.place();
    });
    refuses("not defined on every path", |b| {
        let mut inner = b.param(0);
        b.if_(inner.eq(0), || inner = inner + 1);
        b.ret(inner);
    });
    refuses("never sets it", |b| {
        let mut inner = None;
        b.if_(b.param(0).eq(0), || inner = Some(b.var(1)));
        b.ret(inner.unwrap());
    });
}

#[test]
fn calls() {
    refuses("the helper takes (map, key)", |b| b.ret(b.call(Helper::MapDeleteElem, (1,))));
    refuses("returns the other type", |b| b.ret(b.call(Helper::GetCurrentTaskBtf, ())));
    refuses("don't match the parameters", |b| {
        let callee = b.module().function("g", Linkage::Static, &[Param::Ptr], |b| b.ret(0));
        b.ret(b.call(callee, (1,)));
    });
    refuses("a global function takes only", |b| {
        b.module().function("g", Linkage::Global, &[Param::Ptr], |b| b.ret(0));
        b.ret(0);
    });
    refuses("both integers and pointers", |b| {
        b.ret_if(b.param(0).eq(0), 1);
        b.ret(b.call_ptr(Helper::GetCurrentTaskBtf, ()));
    });
}

#[test]
fn memory() {
    refuses("out of bounds", |b| b.ret(b.slot(8).load32(6)));
    refuses("a pointer has 8 bytes", |b| {
        b.slot(8).store32(0, b.slot(8));
        b.ret(0);
    });
    refuses("an atomic has 4 or 8 bytes", |b| b.ret(b.slot(8).fetch_add(Field::new(0, 2), 1)));
    refuses("only a one-entry array", |b| {
        let map = b.module().map(MapDef::array("m", 8, 2));
        b.ret(b.map_value(map).load8(0));
    });
}

#[test]
fn names() {
    for (name, message) in [("f", "used twice"), ("a-b", "not a C identifier")] {
        refuses(message, |b| {
            b.module().map(MapDef::array(name, 8, 1));
            b.ret(0);
        });
    }
}

#[test]
fn limits() {
    refuses("needs 520 bytes of stack", |b| b.ret(b.slot(513).load8(0)));
    refuses("bytes of stack", |b| {
        let live: Vec<_> = (0..80).map(|_| b.call(Helper::KtimeGetNs, ())).collect();
        b.ret(live.into_iter().fold(b.int(0), |sum, value| sum ^ value));
    });
    refuses("jumps over 32768 instructions", |b| {
        let slot = b.slot(8);
        b.if_(b.param(0).eq(0), || (0..32768).for_each(|value| slot.store64(0, value)));
        b.ret(0);
    });
}
