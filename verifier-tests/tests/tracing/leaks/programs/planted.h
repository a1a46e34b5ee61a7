/* A program leaks only in `leaky`, and frees all that it allocates in `tidy`. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))
#define CHECK(condition) ((condition) ? (void)0 : (fputs(#condition " failed\n", stderr), exit(1)))

/* The bytes that have been leaked. */
static size_t due __attribute__((unused));
static void *volatile kept __attribute__((unused));

/* Leaks the block of a call, which asks for `bytes`. */
#define LEAK(bytes, call) (CHECK(kept = (call)), due += (bytes))

/* In a child of its own, frees the block of a call, which `release` knows as `p`. If the block seemed
 * to stay, no later one at its address could hide that. */
#define TIDY(call, release)                      \
    do {                                         \
        int status;                              \
        if (fork() == 0) {                       \
            void *p = kept = (call);             \
            CHECK(p);                            \
            release;                             \
            _exit(0);                            \
        }                                        \
        CHECK(wait(&status) > 0 && status == 0); \
    } while (0)

#define PRINT_DUE() printf("due %zu\n", due)
