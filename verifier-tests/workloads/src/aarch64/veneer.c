/* Calls an empty function that is linked beyond the reach of `bl`, so many samples land in the
 * veneer that the linker puts between them. It has no CFI. */
#include "burn.h"

FRAME __attribute__((section(".far"))) void far_away(void)
{
}

FRAME void call_loop(long ms)
{
    REPEAT_FOR(ms)
        for (int i = 0; i < 50000; i++)
            far_away();
}

int main(int argc, char **argv)
{
    call_loop(duration_ms(argc, argv));
    return 0;
}
