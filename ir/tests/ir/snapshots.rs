//! IR and the bytecode made of it, for a person to read.

use ehbpf_ir::bpf;
use ehbpf_ir::{Helper, Linkage, MapDef, MapType, Module, Param, ProgramType, field};

#[repr(C)]
struct Registers {
    pc: u64,
    sp: u64,
}

#[repr(C)]
struct Walk {
    depth: u32,
    status: u8,
    registers: Registers,
    frames: [u64; 64],
}

fn listing(module: &Module) -> String {
    format!("{module}\n{}", bpf::disassemble(module).unwrap())
}

#[test]
fn fields_constants_and_cold_paths() {
    let module = Module::new();
    module.function(
        "record",
        Linkage::Global,
        &[Param::Memory(size_of::<Walk>() as u32), Param::Int],
        |b| {
            let (walk, bias) = (b.ptr_param(0), b.param(1));
            b.ret_if(walk.is_null().unlikely(), 0);
            let depth = walk.load(field!(Walk, depth));
            b.if_(depth.ge(64).unlikely(), || {
                walk.store(field!(Walk, status), 3);
                b.ret(1);
            });
            let pc = (walk.load(field!(Walk, registers.pc)) + bias) ^ 0x1234_5678_9abc_u64;
            walk.element(field!(Walk, frames[0]), depth).store64(0, pc);
            walk.store(
                field!(Walk, registers.sp),
                walk.load(field!(Walk, frames[2])).sign_extend(32),
            );
            b.ret(pc.low32());
        },
    );
    insta::assert_snapshot!(listing(&module));
}

#[test]
fn loops_and_dead_code() {
    let module = Module::new();
    module.function("steps", Linkage::Static, &[Param::Int], |b| {
        let (n, unused) = (b.var(b.param(0)), b.var(0));
        b.for_range(0, 100, |step, steps| {
            b.ret_if(n.eq(1).unlikely(), step);
            unused.set(unused + step);
            b.if_(n.any_bits(1), || {
                n.set(n * 3 + 1);
                steps.continue_();
                b.call(Helper::KtimeGetNs, ());
            });
            n.set(n >> 1);
        });
        b.ret(-1);
    });
    insta::assert_snapshot!(listing(&module));
}

fn counter() -> Module {
    let module = Module::new();
    let totals = module.map(MapDef::array("totals", 1 << 20, 1));
    let counts = module
        .map(MapDef::new("counts", MapType::Hash, 8, 8, 1024).with_flags(MapDef::NO_PREALLOCATION));
    let square = module
        .function("square", Linkage::Global, &[Param::Int], |b| b.ret(b.param(0) * b.param(0)));
    module.program("count", ProgramType::PerfEvent, |b, _| {
        let key = b.slot(8);
        key.store64(0, b.call(Helper::GetCurrentPidTgid, ()));
        b.bpf_loop("turn", 4, key, |b, turn, key| {
            key.store64(0, key.load64(0) + b.call(square, (turn,)));
            b.ret(0);
        });
        let count = b.lookup(counts, key);
        b.if_(!count.is_null(), || count.atomic_add(field!(Registers, pc), 1));
        b.map_value(totals).store32(0x1_0000, 7);
        b.ret(0);
    });
    module
}

#[test]
fn maps_and_calls() {
    insta::assert_snapshot!(listing(&counter()));
}

#[test]
fn linked() {
    let elf = bpf::object(&counter()).unwrap();
    let linked = bpf::link(&elf, |name| Some(if name == "totals" { 7 } else { 8 })).unwrap();
    let program = linked.program("count").unwrap();
    assert_eq!(program.program_type, ProgramType::PerfEvent);
    insta::assert_snapshot!(format!("{:?}\n{}", program.func_info, bpf::Listing(&program.insns)));

    let missing = bpf::link(&elf, |name| (name == "totals").then_some(7)).unwrap_err();
    assert_eq!(missing.to_string(), "can't link the BPF object: no descriptor for map `counts`");
}

#[test]
fn other_loaders_see_the_map_definitions() {
    let object = aya_obj::Object::parse(&bpf::object(&counter()).unwrap()).unwrap();
    let map = &object.maps["counts"];
    let numbers =
        [map.map_type(), map.key_size(), map.value_size(), map.max_entries(), map.map_flags()];
    assert_eq!(numbers, [MapType::Hash as u32, 8, 8, 1024, 1]);
    assert_eq!(object.license.as_c_str(), bpf::LICENSE);
}
