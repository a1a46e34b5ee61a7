/* Runs in generated code at CODE, and in an inlined function, after planting what its arguments say:
 *   link=TARGET  a symbolic link to TARGET, as its perf map
 *   move=FILE    FILE, as its perf map
 *   dump=FILE    FILE, in place of the jitdump that it has mapped */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "burn.h"

#define CODE 0x10000000

#ifdef __aarch64__
/* stp x29, x30, [sp, -16]!; mov x29, sp; blr x0; ldp x29, x30, [sp], 16; ret */
static const unsigned CALL[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0000, 0xa8c17bfd, 0xd65f03c0};
#else
/* push rbp; mov rbp, rsp; call rdi; pop rbp; ret */
static const unsigned char CALL[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#endif

INLINED void only_in_dwo(void)
{
    burn(100);
}

FRAME void only_in_debug_file(void)
{
    only_in_dwo();
}

int main(int argc, char **argv)
{
    char map[64];
    sprintf(map, "/tmp/perf-%d.map", getpid());
    for (char **word = argv + 1; word < argv + argc; word++) {
        const char *path = strchr(*word, '=') + 1;
        if (strncmp(*word, "link=", 5) == 0) {
            CHECK(symlink(path, map) == 0);
        } else if (strncmp(*word, "move=", 5) == 0) {
            CHECK(rename(path, map) == 0);
        } else {
            int dump = open("/tmp/jit-1.dump", O_CREAT | O_RDWR, 0600);
            CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0) != MAP_FAILED);
            CHECK(rename(path, "/tmp/jit-1.dump") == 0);
        }
    }
    char *code = mmap((void *)CODE, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(code != MAP_FAILED);
    memcpy(code, CALL, sizeof CALL);
    __builtin___clear_cache(code, code + sizeof CALL);
    ((void (*)(void (*)(void)))code)(only_in_debug_file);
    /* The process stays alive until its input ends. */
    CHECK(write(1, "\n", 1) == 1);
    return getchar() != EOF;
}
