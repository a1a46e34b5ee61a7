/* Runs STACKS different stacks of DEPTH frames in turn, through the functions that functions.h
 * defines. Usage: call_tree STACKS DEPTH CHURNED_BYTES MILLISECONDS */
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define FRAME __attribute__((noipa))
/* _start, two in libc, main and the leaf. */
#define OTHER_FRAMES 5
#define FUNCTION_BITS 14

typedef void step(uint64_t state, long left);
extern step *const steps[];

static volatile char *buffer;
static long churned;

/* Takes a few hundred microseconds, so that the next sample finds another stack. */
FRAME static void leaf(void)
{
    long turns = 500000;
    for (long at = 0; at < churned; at += 64)
        buffer[at]++;
    if (churned == 0)
        __asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns) : : "cc");
}

#define NEXT(state) ((state) * 6364136223846793005u + 1442695040888963407u)

#define STEP(name, bytes)                                  \
    FRAME void name(uint64_t state, long left)             \
    {                                                      \
        char local[bytes];                                 \
        __asm__ volatile("" : : "r"(local) : "memory");    \
        if (left == 1)                                     \
            leaf();                                        \
        else                                               \
            steps[NEXT(state) >> (64 - FUNCTION_BITS)](NEXT(state), left - 1); \
    }

#include "functions.h"

static long milliseconds(void)
{
    return clock() / (CLOCKS_PER_SEC / 1000);
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    long stacks = atol(argv[1]), depth = atol(argv[2]), end = atol(argv[4]);
    churned = atol(argv[3]);
    buffer = calloc(churned + 1, 1);
    for (uint64_t turn = 0; turn % 64 != 0 || milliseconds() < end; turn++) {
        uint64_t state = NEXT(NEXT(turn % stacks));
        steps[state >> (64 - FUNCTION_BITS)](state, depth - OTHER_FRAMES);
    }
    return 0;
}
