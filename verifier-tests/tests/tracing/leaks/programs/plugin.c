/* A library that allocates from mimalloc as soon as it is loaded. */
#include <mimalloc.h>

#include "planted.h"

FRAME void leaky(void)
{
    LEAK(4321, mi_malloc(4321));
    mi_free(kept = mi_malloc(1000000));
}

__attribute__((constructor)) static void start(void)
{
    leaky();
    PRINT_DUE();
}
