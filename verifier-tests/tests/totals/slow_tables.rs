//! A process that is gone before its table is compiled loses nothing.

use super::*;

/// A program that runs generated code for a second, and names that code in a perf map.
const JIT: &str = r#"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __aarch64__
const unsigned code[] = {0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
#else
const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xcf, 0x75, 0xfc, 0x5d, 0xc3};
#endif
int main() {
    char path[64], *page = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    __builtin___clear_cache(page, page + sizeof code);
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%p 100 generated\n", page);
    fclose(map);
    while (clock() < CLOCKS_PER_SEC)
        ((void (*)(long))page)(1000000);
}"#;

/// More than 1 MiB of code in one piece would be analysed on demand, and its table would be ready at once.
const JUMPS_IN_SECTION: u32 = 250_000;

/// Builds the C program `main` as `maze`, with so many jumps that its table takes seconds to
/// compile.
pub fn build_maze(recorder: &Recorder, main: &str, jumps: u32) {
    // With no CFI, each of the jumps may start a function, and that has to be ruled out.
    let piece = if cfg!(target_arch = "aarch64") {
        format!(".fill {JUMPS_IN_SECTION}, 4, 0x14000001; add sp, sp, 16; ret")
    } else {
        format!(".fill {JUMPS_IN_SECTION}, 2, 0x00eb; pop %rbp; ret")
    };
    let section = |index| format!(".section maze{index}, \"ax\"; .p2align 12; {piece}\n");
    let maze = String::from_iter((0..jumps / JUMPS_IN_SECTION).map(section));
    std::fs::write(recorder.path("maze.s"), maze).unwrap();
    std::fs::write(recorder.path("main.c"), main).unwrap();
    recorder.succeed("cc -w main.c maze.s -o maze");
}

#[test]
fn its_jit_code_keeps_its_names() {
    let Some(recorder) = recorder() else { return };
    build_maze(&recorder, JIT, 1_000_000);
    // The shell reaps the program, so that nothing of it is left in `/proc`.
    let recorded = recorder.record("-- sh -c './maze & echo $! >pid; wait'");
    recorder.succeed("rm /tmp/perf-$(cat pid).map");
    assert!(recorded.count_with(";main;generated_[j]") > 0, "{:#?}", recorded.stacks);
    assert_eq!(recorded.count_with("[jit+"), 0, "{}", recorded.stderr);
}

#[test]
fn stacks_lists_its_thread() {
    let Some(recorder) = recorder() else { return };
    build_maze(&recorder, "#include <time.h>\nint main() { while (clock() < 6e5); }", 500_000);
    // The priority keeps the thread on its CPU, so that it is sampled. The shell has one child at
    // any moment.
    let command = "sh -c 'chrt -f 1 ./maze; sleep 20; true'";
    let script = format!("$EHBPF stacks -d 300ms -o out.folded --stats out.json -- {command}");
    let recorded = recorder.read(recorder.run(&script), 0);
    assert_eq!(recorded.stat("samples"), 2, "{:#?}", recorded.stacks);
}
