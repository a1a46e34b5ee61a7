//! A program of our own on a probe: its cookie, and the life of its spec.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use ehbpf::host::sys::memory::SharedMemory;
use ehbpf::host::sys::trace_event::TaskScope;
use ehbpf::maps::Specs;
use ehbpf::maps::{create_map, programs};
use ehbpf::probe::{Arguments, Armed, TargetFiles, resolve};
use ehbpf_ir::{Field, Helper, MapDef, Module, ProgramType};
use ehbpf_runtime::layout::Spec;

use super::stacks::send_command;
use super::*;

const OWN_COOKIE: u32 = 0xfeed_f00d;

#[test]
fn a_cookie_has_the_spec_s_id_until_that_is_freed() {
    let Some(tracer) = tracer() else { return };
    let array = |bytes: usize| {
        let definition = MapDef::array("words", bytes as u32, 1).with_flags(MapDef::MMAPABLE);
        let map = create_map(&definition).unwrap();
        (SharedMemory::map(map.fd().as_fd(), bytes).unwrap(), map, definition)
    };
    let ((sum, map, definition), module) = (array(8), Module::new());
    let cookies = module.map(definition);
    module.program("add_cookie", ProgramType::Kprobe, |b, context| {
        let cookie = b.call(Helper::GetAttachCookie, (context,));
        b.map_value(cookies).atomic_add(Field::new(0, 8), cookie);
        b.ret(0);
    });
    let program = programs::load(&module, |_| Some(map.fd().as_fd())).unwrap().remove(0).descriptor;
    let specs = Specs::new(array(2 * size_of::<Spec>()).0, 2);

    let mut server = tracer.start_until_ready("exec ./calls serve 10");
    let (probe, places) =
        ("uprobe:calls:middle".parse().unwrap(), TargetFiles::processes(&[server.id()]));
    let probes = [probe];
    for (arguments, id) in [(Arguments::All, 1), (Arguments::None, 0), (Arguments::All, 1)] {
        let point = resolve(&probes, &places, &arguments).unwrap().points.remove(0);
        let arm = || Armed::new(&point, &specs, program.as_fd(), OWN_COOKIE);
        let mut armed = arm().unwrap();
        armed.watch(TaskScope::Thread(server.id())).unwrap();
        send_command(&mut server, b'n');
        assert_eq!(sum.word(0).swap(0, Ordering::SeqCst), 10 * (id << 32 | u64::from(OWN_COOKIE)));
        assert_eq!((specs.in_use() as u64, arm().is_err()), (id, id == 1));
        drop(armed);
        send_command(&mut server, b'n');
        assert_eq!((specs.in_use(), sum.word(0).load(Ordering::SeqCst)), (0, 0));
    }
    server.wait().unwrap();
}
