/* Under jemalloc: 1,000 blocks are freed through its sized call, and 777 bytes leak. */
#include "planted.h"

void *mallocx(size_t size, int flags);
void sdallocx(void *block, size_t size, int flags);
static void *volatile blocks[1000];

FRAME void tidy(void)
{
    for (int i = 0; i < 1000; i++)
        blocks[i] = malloc(1000);
    for (int i = 0; i < 1000; i++)
        sdallocx(blocks[i], 1000, 0);
}

FRAME void leaky(void) { blocks[0] = mallocx(777, 0); }

int main(void)
{
    tidy();
    leaky();
}
