/* 12,345 bytes leak, and 1,000,000 are freed. */
#include "planted.h"

static void *volatile block;

FRAME void leaky(void) { block = malloc(12345); }

FRAME void tidy(void)
{
    block = malloc(1000000);
    free(block);
}

int main(void)
{
    leaky();
    tidy();
}
