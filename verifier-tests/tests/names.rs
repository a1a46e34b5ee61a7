//! The commands and options that name frames.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use ehbpf::embed::Names;
use ehbpf::process::RuntimeAddress;
use ehbpf_verifier_tests::guest::{Guest, KERNELS};
use ehbpf_verifier_tests::machine::{ehbpf, is_root, skip};
use ehbpf_verifier_tests::workloads;

const WHOLE: &str = ";main;outer;inlined_high_[i];inlined_low_[i];burn;spin ";

/// Runs a script in an empty directory, and returns its standard output and error.
fn run(script: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new("bash")
        .args(["-ec", &format!("exec 2>&1; ehbpf() {{ \"$EHBPF\" \"$@\"; }}\n{script}")])
        .current_dir(&directory)
        .env("EHBPF", ehbpf())
        .env("WORKLOADS", workloads::directory())
        .env("TESTS", concat!(env!("CARGO_MANIFEST_DIR"), "/tests"))
        .env("XDG_CACHE_HOME", directory.path())
        .env_remove("DEBUGINFOD_URLS")
        .env_remove("SUDO_UID")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn symbolize_answers_good_lines_and_numbers_the_bad() {
    let text = run(r"cp $WORKLOADS/inlined .; main=$(nm inlined | sed -n 's/ T main$//p')
        printf '%s\r\n\r\nmain\n0X0' $main | ehbpf symbolize --json inlined || echo status $?
        ehbpf symbols --ranges inlined -o names.symbfile
        cmp <(ehbpf symbolize inlined $main) <(ehbpf symbolize names.symbfile $main)");
    let lines = Vec::from_iter(text.lines());
    let answer: serde_json::Value = serde_json::from_str(lines[0]).unwrap();
    let frame = answer["frames"].as_array().unwrap().last().unwrap();
    assert!(frame["function"] == "main" && frame["inlined"] == false && frame["line"].is_u64());
    assert!(lines[1].contains("line 3: 'main' is not an address"), "{text}");
    assert_eq!(lines[2..4], [r#"{"address":"0x0","frames":[]}"#, "status 1"]);
}

#[test]
fn symbolize_names_a_running_process() {
    let text = run(r#"cat > waits.c <<'END'
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) { printf("%p %p %p\n", main, malloc, free); fflush(stdout); return getchar(); }
END
        gcc -o waits waits.c; coproc ./waits; read -r addresses <&${COPROC[0]}
        ehbpf symbolize --no-inlines -p $COPROC_PID $addresses | cut -d' ' -f2"#);
    assert_eq!(text, "main\nmalloc\nfree\n");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn symbolize_names_a_32_bit_process() {
    let text = run(r#"cat > waits.s <<'END'
        .globl _start
        _start: mov $4, %eax; mov $1, %ebx; mov $newline, %ecx; mov $1, %edx; int $0x80
        .type waits, @function
        waits: mov $3, %eax; xor %ebx, %ebx; mov %esp, %ecx; int $0x80
        mov $1, %eax; int $0x80
        .size waits, . - waits
        newline: .byte 10
END
        gcc -m32 -nostdlib -static -o waits waits.s; coproc ./waits; read -r <&${COPROC[0]}
        ehbpf symbolize -p $COPROC_PID $(nm waits | sed -n 's/ t waits$//p') | cut -d' ' -f2"#);
    assert_eq!(text, "waits\n");
}

fn start(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

/// Writes a line to a program, and returns the line that it answers with.
fn ask(program: &mut Child, line: &str) -> String {
    writeln!(program.stdin.as_mut().unwrap(), "{line}").unwrap();
    BufReader::new(program.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
}

/// Makes a process change its code in every way, and checks after each change the names given by
/// the symbolizer that `open` returns.
fn follows_changing_code<F: FnMut(u64) -> Option<String>>(open: impl FnOnce(u32) -> F) {
    let directory = tempfile::tempdir().unwrap();
    let shell = |script: &str| run(&format!("cd '{}'; {script}", directory.path().display()));
    shell("gcc -o changing $TESTS/changing.c -ldl
        for name in red tan sky; do gcc -shared -fPIC -DNAME=$name -DSIZE=8 -o $name.so $TESTS/recording/programs/relay.c; done");
    let mut process =
        start(Command::new(directory.path().join("changing")).current_dir(&directory));
    ask(&mut process, "close");
    let mut name = open(process.id());
    let mut change = |line| u64::from_str_radix(&ask(&mut process, line), 16).unwrap();

    let address = change("open ./red.so");
    assert_eq!(name(address).unwrap(), "red");
    assert_eq!(change("open ./tan.so"), address, "the test needs the same address");
    assert_eq!(name(address).unwrap(), "tan");
    for (script, expected) in
        [("cat red.so >tan.so", "red"), ("rm tan.so; cp sky.so tan.so", "sky")]
    {
        change("close");
        shell(script);
        assert_eq!(change("open ./tan.so"), address);
        assert_eq!(name(address).unwrap(), expected);
    }
    shell("rm tan.so");
    assert_eq!(name(address).unwrap(), "sky");
    change("close");
    assert_eq!(name(address), None);

    let generated = change("jit first");
    assert_eq!(name(generated).unwrap(), "first");
    change("jit second");
    assert_eq!(name(generated).unwrap(), "second");
    let in_file = change("dual third");
    assert_eq!(name(in_file).unwrap(), "third");

    let address = change("open ./red.so");
    assert_eq!(name(address).unwrap(), "red");
    assert!(process.wait().unwrap().success());
    let names = [address, generated, in_file].map(|address| name(address).unwrap());
    assert_eq!(names, ["red", "second", "third"]);
    shell("sleep 0.02; cat sky.so >red.so");
    assert_eq!(name(address), None);
}

#[test]
fn an_embedder_gets_the_names_of_code_that_changes() {
    follows_changing_code(|pid| {
        let mut names = Names::open(pid).unwrap();
        move |address| Some(names.stack(&[address])[0].1.last()?.function.to_string())
    });
}

#[test]
fn symbolize_gives_the_names_of_code_that_changes() {
    let mut symbolize = None;
    follows_changing_code(|pid| {
        let command = &mut Command::new(ehbpf());
        let symbolize =
            symbolize.insert(start(command.args(["symbolize", "-p", &pid.to_string()])));
        move |address| {
            let answer = ask(symbolize, &format!("{address:#x}"));
            answer.split(' ').nth(1).filter(|&name| name != "??").map(str::to_owned)
        }
    });
    assert!(symbolize.unwrap().wait().unwrap().success());
}

#[test]
fn a_profile_is_named_later_from_a_symbfile_or_a_debug_file() {
    if !is_root() {
        return;
    }
    let text =
        run("cp $WORKLOADS/inlined app; mkdir debug; objcopy --only-keep-debug app debug/app.debug
        ehbpf symbols --ranges app -o any.symbfile
        ehbpf record --no-inlines -o - -- ./app; echo =====
        strip app
        ehbpf record --debug-dir debug -o - -- ./app; echo =====
        ehbpf record --symbfile any.symbfile -o - -- ./app; echo =====
        ehbpf record --no-symbols -o raw.pb.gz -- ./app; rm app
        ehbpf report raw.pb.gz --debug-dir debug -o -; echo =====
        ehbpf report raw.pb.gz --symbfile any.symbfile -o -");
    let parts = Vec::from_iter(text.split("====="));
    assert!(parts[0].contains(";main;outer;burn;spin ") && !parts[0].contains("_[i]"), "{text}");
    for part in &parts[1..] {
        assert!(part.contains(WHOLE), "{part}");
    }
}

#[test]
fn jit_frames_have_the_names_of_their_time() {
    if !is_root() {
        return;
    }
    let text = run("gcc -O2 -w -o jit $TESTS/jitdump.c; ehbpf record -o - -- ./jit");
    for (right, wrong) in [("red", "blue"), ("blue", "red")] {
        assert!(text.contains(&format!(";main;{right}_[j];under_{right}")), "{text}");
        assert!(!text.contains(&format!("{wrong}_[j];under_{right}")), "{text}");
    }
}

#[test]
fn a_jitdump_of_node_names_javascript_functions() {
    if !is_root() {
        return;
    }
    if Command::new("node").arg("-v").output().is_err() {
        return skip("it needs node");
    }
    let text = run(
        "ehbpf record --no-inlines -o - -- node --perf-prof $TESTS/../../loader/symbolize/tests/programs/hot.js",
    );
    assert!(
        text.split([';', '\n']).any(|frame| frame.contains("hotLoop") && frame.contains("_[j]")),
        "{text}"
    );
}

#[test]
fn the_kernel_names_its_functions_as_it_lists_them() {
    if !is_root() {
        return;
    }
    let mut symbols = ehbpf::maps::KernelSymbols::open().unwrap();
    assert!(symbols.stays_current(), "the BPF program was not loaded");
    let list = std::fs::read_to_string("/proc/kallsyms").unwrap();
    let address_of = |name| {
        let line = list.lines().find(|line| line.split(' ').nth(2) == Some(name))?;
        u64::from_str_radix(line.split(' ').next()?, 16).ok()
    };
    assert_eq!(symbols.text_address(), address_of("_text").unwrap_or_default());
    for name in ["vfs_read", "schedule", "do_exit"] {
        let start = address_of(name).unwrap();
        let symbol = symbols.find(RuntimeAddress(start + 4)).unwrap();
        assert_eq!((&*symbol.name, symbol.addresses.start), (name, start));
    }
    assert_eq!(symbols.find(RuntimeAddress(0x1000)), None);
}

#[test]
fn so_do_the_stock_kernels() {
    let tests = std::env::current_exe().unwrap();
    for guest in KERNELS.into_iter().filter_map(Guest::new) {
        let script = format!("'{}' the_kernel_names_its_functions", tests.display());
        let printed = guest.file(&tests).run(&script);
        assert!(printed.contains(" 1 passed"), "{printed}");
    }
}
