//! The rules of the Go runtime's special functions. `verifier-tests` profiles live Go programs.

use ehbpf_compiler::arch::aarch64::{X30, x};
use ehbpf_compiler::{Cfa, Frame, RegisterRule, Rule, compile};
use ehbpf_gopclntab::{GoFunction, PcLineTable};

#[test]
fn the_runtime_has_its_ends_and_its_switches_of_stacks() {
    for machine in ["amd64", "arm64"] {
        let command = format!("GOARCH={machine} go build -ldflags=-s");
        super::build(&command, "empty.go").inspect(|elf| check_runtime(elf));
    }
}

fn check_runtime(elf: &[u8]) {
    let artifact = compile(elf).unwrap();
    let table = PcLineTable::parse(elf).unwrap().unwrap();
    let rules = |name: &str| -> Vec<Rule> {
        let named = table.functions().filter(|f| f.name() == name.as_bytes());
        let addresses = named.flat_map(|f| f.start()..f.end());
        addresses.filter_map(|at| artifact.table().lookup(at)).collect()
    };
    let has_frame = |name, test: fn(&Frame) -> bool| {
        let mut rules = rules(name).into_iter();
        rules.any(|rule| matches!(rule, Rule::Frame(frame) if test(&frame)))
    };
    for name in ["runtime.goexit", "runtime.mstart", "runtime.rt0_go"] {
        let mut rules = rules(name);
        rules.dedup();
        assert_eq!(rules, [Rule::Outermost], "{name}");
    }
    for name in ["runtime.mcall", "runtime.morestack", "runtime.clone"] {
        assert!(rules(name).contains(&Rule::Outermost) && has_frame(name, |_| true), "{name}");
    }
    for name in ["runtime.systemstack", "runtime.asmcgocall"] {
        let loads_cfa = |f: &Frame| f.switches_stack && matches!(f.cfa, Cfa::Expression(_));
        assert!(has_frame(name, loads_cfa), "{name}");
    }
    assert!(has_frame("runtime.nanotime1", |frame| frame.switches_stack));
    assert!(has_frame("runtime.asyncPreempt", |frame| frame.signal));
    assert!(!rules("runtime.sigtramp").contains(&Rule::Outermost));

    // All compiled code has rules. On x86-64, so does all the assembly that Go's runtime can unwind
    // from.
    let has_link = artifact.arch().link().is_some();
    let is_described = |f: &GoFunction| !(f.writes_stack_pointer() || has_link && f.is_assembly());
    for function in table.functions().filter(is_described) {
        for (range, _) in function.stack_heights() {
            assert!(range.step_by(4).all(|at| artifact.table().lookup(at).is_some()));
        }
    }
    if has_link {
        assert!(has_frame("runtime.asyncPreempt", |frame| frame.register(X30).is_some()));
        assert!(rules("runtime.asyncPreempt").len() > 256, "it has a rule past its call");
        // A function calls `morestack` with its own return address in x3.
        assert!(has_frame("runtime.main", |f| f.return_address == RegisterRule::Register(x(3))));
        assert!(has_frame("runtime.morestack", |frame| frame.register(x(3)).is_some()));
    }
}
