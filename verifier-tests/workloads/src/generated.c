/* Runs the code of generated.S from anonymous memory, as a JIT would. The argument says which. */
#include "burn.h"
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#define PAGE (64 << 10)
#define CODE(name) name, name##_end
#define DECLARE(name) extern const char name[], name##_end[]

DECLARE(trampoline);
DECLARE(bare_leaf);
DECLARE(endless_leaf);
DECLARE(small_frame);
DECLARE(large_frame);
DECLARE(framed);

typedef void work(long);
typedef void generated(long, work *, void *);

static char *room;

/* Returns a copy of the code at the start of a page of its own, or else over `old`. */
static generated *generate(const char *start, const char *end, void *old)
{
    char *code = old ? old : (room += PAGE);
    memcpy(code, start, end - start);
    __builtin___clear_cache(code, code + (end - start));
    return (generated *)code;
}

FRAME void inner(generated *code, long ms)
{
    code(ms, burn, 0);
}

FRAME void outer(generated *code, long ms)
{
    inner(code, ms);
}

FRAME void repeat(generated *code, long ms)
{
    REPEAT_FOR(ms)
        code(TURNS, 0, 0);
}

FRAME void small_work(long ms)
{
    burn(ms);
}

FRAME void large_work(long ms)
{
    burn(ms);
}

static void *small_return;

FRAME void note_return(long ms)
{
    (void)ms;
    small_return = __builtin_return_address(0);
}

FRAME void small(generated *code, work *callee)
{
    code(100, callee, 0);
}

/* The small frame's rule would find a plausible caller in the large frame. */
FRAME void large(generated *code)
{
    code(100, large_work, small_return);
}

/* Runs so many functions with frame pointers that any other looks likely to have one. */
FRAME void form_habit(void)
{
    for (int copy = 0; copy < 100; copy++)
        generate(CODE(framed), 0)(4, burn, 0);
}

static void finish(int signal)
{
    _exit(signal != SIGVTALRM);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    room = mmap(0, 128 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(room != MAP_FAILED);
    if (strcmp(argv[1], "trampoline") == 0)
        outer(generate(CODE(trampoline), 0), 1000);
    if (strcmp(argv[1], "leaf") == 0)
        repeat(generate(CODE(bare_leaf), 0), 1000);
    if (strcmp(argv[1], "endless") == 0) {
        signal(SIGVTALRM, finish);
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value = {.tv_sec = 1}}, 0);
        outer(generate(CODE(endless_leaf), 0), 0);
    }
    if (strcmp(argv[1], "reuse") == 0) {
        small((generated *)(void *)note_return, 0);
        void *page = generate(CODE(small_frame), 0);
        for (int turn = 0; turn < 5; turn++) {
            small(generate(CODE(small_frame), page), small_work);
            large(generate(CODE(large_frame), page));
        }
    }
    if (strcmp(argv[1], "habit") == 0) {
        form_habit();
        repeat(generate(CODE(bare_leaf), 0), 500);
        outer(generate(CODE(trampoline), 0), 500);
    }
    return 0;
}
