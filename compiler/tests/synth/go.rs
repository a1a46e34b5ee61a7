//! The rules of the Go runtime's special functions. `verifier-tests` profiles live Go programs.

use ehbpf_compiler::arch::aarch64::{X30, x};
use ehbpf_compiler::{
    Artifact, Cfa, Code, Frame, Incomplete, Outcome, RegisterRule, Registers, Rule, Walker, compile,
};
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
    for name in ["runtime.mcall", "runtime.clone"] {
        assert!(rules(name).contains(&Rule::Outermost) && has_frame(name, |_| true), "{name}");
    }
    for name in ["runtime.systemstack", "runtime.asmcgocall", "runtime.morestack"] {
        let loads_cfa = |f: &Frame| f.switches_stack && matches!(f.cfa, Cfa::Expression(_));
        assert!(has_frame(name, loads_cfa), "{name}");
    }
    check_preemption(&artifact, &table);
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

/// A stack ends at `morestack` only if `newstack` is giving up the goroutine.
fn check_preemption(artifact: &Artifact, table: &PcLineTable) {
    let (arch, rules) = (artifact.arch(), artifact.table());
    let find = |name: &str, test: &dyn Fn(&Frame) -> bool| {
        let function = table.functions().find(|f| f.name() == name.as_bytes()).unwrap();
        let mut addresses = (function.start()..function.end()).step_by(4);
        addresses.find(|&at| matches!(rules.lookup(at), Some(Rule::Frame(f)) if test(&f))).unwrap()
    };
    let in_morestack = find("runtime.morestack", &|frame| frame.switches_stack);
    let outcome = |pc| {
        let registers = Registers::of(arch, pc, 0x7000);
        let mut walker = Walker::new(8);
        let read = |_| Some(in_morestack + 4);
        let stack = walker.walk(&registers, read, |_| Code::Table { table: rules, bias: 0 });
        (stack.frames.len(), stack.outcome)
    };
    let in_newstack = |test: fn(&RegisterRule) -> bool| {
        find("runtime.newstack", &|frame| frame.register(arch.fp()).is_some_and(test))
    };
    let preempting = in_newstack(|fp| matches!(fp, RegisterRule::Value(_)));
    assert_eq!(outcome(preempting), (2, Outcome::Whole));
    // Otherwise the walk goes on, and needs the register that leads to the goroutine.
    let growing = in_newstack(|fp| matches!(fp, RegisterRule::AtCfa(_)));
    assert_eq!(outcome(growing), (2, Incomplete::LostRegister.into()));
}
