//! `compile`, `dump` and `check`, as a user types them.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A library whose function `wrong` pushes a register without saying so in its CFI. That function
/// exists only if `WRONG` is defined.
const LIBRARY: &str = "
    .globl right, wrong; .type right, @function; .type wrong, @function
    right: .cfi_startproc
        push %rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16
        pop %rbp; .cfi_def_cfa_offset 8
        ret; .cfi_endproc; .size right, . - right
    .ifdef WRONG
    wrong: .cfi_startproc; push %rbx; nop; pop %rbx; ret; .cfi_endproc; .size wrong, . - wrong
    .endif
";

struct Shell(TempDir);

struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Shell {
    /// Creates a directory with `good.so` and `bad.so`.
    fn new() -> Self {
        let shell = Self(TempDir::new().unwrap());
        fs::write(shell.0.path().join("f.s"), LIBRARY).unwrap();
        shell.ok("chmod 700 .; link() { ld -shared --build-id=0xabcd -Ttext=0x10000 f.o -o $1; }
            as f.s -o f.o; link good.so; as --defsym WRONG=1 f.s -o f.o; link bad.so");
        shell
    }

    fn run(&self, script: &str) -> Ran {
        let output = Command::new("sh")
            .args(["-ec", &format!("ehbpf() {{ \"$EHBPF\" \"$@\"; }}; {script}")])
            .current_dir(self.0.path())
            .env("EHBPF", env!("CARGO_BIN_EXE_ehbpf"))
            .env("XDG_CACHE_HOME", self.0.path().join("cache"))
            .env_remove("SUDO_UID")
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    fn ok(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.status, 0, "{script}: {}", ran.err);
        ran.out
    }

    fn fails(&self, script: &str, status: i32, cause: &str) {
        let ran = self.run(script);
        assert!(
            ran.status == status && ran.err.contains(cause),
            "{script}: {} {}",
            ran.status,
            ran.err
        );
    }
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_binary_and_its_artifact_dump_alike() {
    let shell = Shell::new();
    shell.ok("ehbpf compile good.so -o good.art; ehbpf compile good.so -o - | cmp - good.art");
    assert_eq!(
        shell.ok("ehbpf dump --rows good.art"),
        "0000000000010000 0000000000010001 cfa=rsp+8 ra=c-8 rbp=u\n\
         0000000000010001 0000000000010002 cfa=rsp+16 ra=c-8 rbp=c-16\n\
         0000000000010002 0000000000010003 cfa=rsp+8 ra=c-8 rbp=c-16\n"
    );
    shell.ok("ehbpf compile good.so --no-chunks -o lean.art");
    for view in ["--rows", "--table", "--ir", "--bpf"] {
        let [binary, full, lean] = ["good.so", "good.art", "lean.art"]
            .map(|file| shell.ok(&format!("ehbpf dump {view} {file}")));
        assert!(binary.lines().count() >= 3 && binary == full && binary == lean, "{view}");
    }
}

#[test]
fn compile_prints_the_promised_fields_and_fills_the_cache() {
    let shell = Shell::new();
    let object = objects(&shell.ok("ehbpf compile --json good.so")).remove(0);
    assert_eq!([&object["path"], &object["build_id"]], ["good.so", "abcd"]);
    for (field, value) in
        [("fdes", 1), ("rows", 3), ("rules", 3), ("unsupported_rows", 0), ("chunks", 1)]
    {
        assert_eq!(object[field], value, "{field}");
    }
    for field in ["eh_frame_bytes", "table_bytes", "instructions"] {
        assert!(object[field].as_u64().unwrap() > 0, "{field}");
    }
    assert_eq!(shell.ok("ls \"$XDG_CACHE_HOME\"/ehbpf/*").trim(), object["artifact"]);
}

#[test]
fn a_tree_is_compiled_in_order_and_a_bad_file_costs_only_itself() {
    let shell = Shell::new();
    let ran = shell.run(
        "mkdir -p tree/a tree/b; cp good.so tree/b; cp bad.so f.o f.s tree/a; ln tree/b/good.so tree/b/hard
        head -c 100 good.so > tree/a/cut.so; mkfifo tree/fifo; ln -s .. tree/a/loop; ln -s /bin/true tree/outside
        ehbpf compile tree --json -o out",
    );
    let paths: Vec<_> = objects(&ran.out).iter().map(|object| object["path"].clone()).collect();
    assert_eq!(paths, ["tree/a/bad.so", "tree/b/good.so"]);
    assert_eq!(ran.status, 1);
    for part in [
        "'tree/a/cut.so': truncated",
        "compiled 2 binaries",
        "1 skipped as not ELF",
        "1 skipped as object",
        "1 failed",
    ] {
        assert!(ran.err.contains(part), "{part}: {}", ran.err);
    }
    // The two libraries have the same build ID, and must still get an artifact each.
    assert_eq!(
        shell
            .ok("ehbpf compile -j1 good.so bad.so -o again >/dev/null; diff -r out again; ls out")
            .lines()
            .count(),
        2
    );
}

#[test]
fn check_names_the_function_whose_cfi_is_wrong() {
    let shell = Shell::new();
    assert_eq!(shell.ok("ehbpf check good.so"), "good.so: ok (3 rows of 1 FDEs checked)\n");
    let ran = shell.run("ehbpf check good.so bad.so");
    assert_eq!(ran.status, 3);
    assert!(
        ran.out.contains("bad.so: wrong-cfi in wrong at 0x10004: the CFA is 8 bytes too low"),
        "{}",
        ran.out
    );
    let finding = &objects(&shell.run("ehbpf check --json bad.so").out)[0]["findings"][0];
    assert_eq!(
        [&finding["kind"], &finding["function"], &finding["address"]],
        ["wrong-cfi", "wrong", "0x10004"]
    );
}

#[test]
fn refusals_name_the_file_and_the_cause() {
    let shell = Shell::new();
    shell.ok("ehbpf compile good.so -o a; head -c 200 a > cut; mkfifo fifo; cp a newer
        printf '\\002' | dd of=newer bs=1 seek=8 conv=notrunc status=none");
    shell.fails("ehbpf dump --rows cut", 1, "'cut': truncated");
    shell.fails("ehbpf dump --rows newer", 1, "'newer': a newer ehbpf");
    shell.fails("ehbpf dump --rows f.s", 1, "neither an ELF file nor an artifact");
    shell.fails("ehbpf dump --rows fifo", 1, "regular file");
    shell.fails("ehbpf dump good.so", 2, "--rows");
    shell.fails("ehbpf compile f.s", 1, "'f.s': not an ELF file");
    shell.fails("ehbpf compile missing good.so", 1, "'missing': No such file");
    shell.fails("ehbpf compile good.so -o ./good.so", 2, "the binary itself");
    shell.fails("ehbpf compile good.so bad.so -o a", 2, "must be a directory");
    shell.fails(
        "mkdir -m 777 open; ehbpf compile good.so --cache-dir open",
        1,
        "other users can write",
    );
    shell.fails("ehbpf check f.o bad.so", 1, "'f.o': an object file");
}

#[test]
fn a_closed_pipe_ends_a_dump_quietly() {
    let ran = Shell::new().run("ehbpf dump --rows /bin/sh | head -1");
    assert_eq!((ran.out.lines().count(), ran.err.as_str()), (1, ""));
}

#[test]
fn check_passes_a_loop_whose_count_is_on_the_stack() {
    let shell = Shell::new();
    // The CFA is rsp + 8, after counting the word at rsp down to 0.
    shell.ok(
        "echo 'f: .cfi_startproc; .cfi_escape 0x0f, 12, 0x77, 0, 0x06, 0x31, 0x1c, 0x12, 0x28, 0xfa, 0xff, 0x77, 8, 0x22
            ret; .cfi_endproc' | as -o loop.o; ld -shared loop.o -o loop.so; ehbpf check loop.so",
    );
}

#[test]
fn check_blames_the_binary_for_an_fde_of_no_length() {
    let ran = Shell::new().run(
        "for f in a b c; do echo \"$f: .cfi_startproc; ret; .cfi_endproc\"; done | as -o cut.o
        ld -shared --eh-frame-hdr cut.o -o cut.so
        section=$(objdump -h cut.so | awk '$2 == \".eh_frame\" { print $6 }')
        fde=$(readelf -wf cut.so | awk '$4 == \"FDE\" && ++n == 2 { print $1 }')
        dd if=/dev/zero of=cut.so bs=1 count=4 seek=$((0x$section + 0x$fde)) conv=notrunc status=none
        ehbpf check cut.so",
    );
    assert_eq!(ran.status, 3, "{}{}", ran.out, ran.err);
    assert!(ran.out.contains("cut.so: invalid-cfi: "), "{}", ran.out);
}

#[test]
fn only_its_owner_can_write_to_an_artifact() {
    let modes = Shell::new()
        .ok("umask 0; touch old; for to in a/b/ new old; do ehbpf compile good.so -o $to >&2; done
        stat -c %a a a/b a/b/* new old");
    assert_eq!(modes, "755\n755\n644\n644\n644\n");
}

#[test]
fn a_tree_has_its_own_debug_files() {
    let shell = Shell::new();
    shell.ok(
        "mkdir -p tree/opt tree/usr/lib/debug/opt; echo '.cfi_sections .debug_frame' | cat - f.s | as -o d.o
        ld -shared d.o -o d.so; debug=tree/usr/lib/debug/opt/d.debug; objcopy --only-keep-debug d.so $debug
        objcopy --strip-all --add-gnu-debuglink=$debug d.so tree/opt/d.so",
    );
    let fdes =
        |input| objects(&shell.ok(&format!("ehbpf compile --json {input}")))[0]["fdes"].clone();
    assert_eq!([fdes("tree"), fdes("tree/opt")], [1, 0]);
}

#[test]
fn a_wrong_debug_file_or_directory_gets_a_warning() {
    let shell = Shell::new();
    shell.ok("mkdir debug; ld -shared --build-id=0x1234 f.o -o debug/good.so.debug");
    for command in ["compile", "dump --rows", "check"] {
        let script = format!("ehbpf {command} good.so --debug-dir debug --debug-dir gone");
        shell.fails(&script, 0, "does not match: its build ID is 1234");
        shell.fails(&script, 0, "--debug-dir gone: no such directory");
    }
}
