#include <stdio.h>
#include <string.h>

/* A function with no size, and a literal pool in its middle. */
__asm__(".text\n"
        ".arch armv8.3-a\n"
        ".globl pooled\n"
        "pooled: ldr x0, 1f; b 2f\n"
        "1: .xword 7\n"
        "2: blraa x0, x1; blrabz x0; braa x0, x1; retaa\n");

static int one(void) { return 1; }
static int (*choose(void))(void) { return one; }
int chosen(void) __attribute__((ifunc("choose")));

int (*volatile hook)(void) = one;

int main(int count, char **arguments) {
    return puts(arguments[0]) + strcmp(arguments[0], arguments[count - 1]) + chosen() + hook();
}
