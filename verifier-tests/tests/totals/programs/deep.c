/* Spends half of a second at the top of its stack, and the other half 3,000 frames down. */
#include "common.h"

FRAME void shallow(void) { spend(50000); }

FRAME void deep(int frames)
{
    if (frames > 1)
        deep(frames - 1);
    else
        spend(50000);
}

int main(void)
{
    for (int i = 0; i < 10; i++) {
        shallow();
        deep(3000);
    }
}
