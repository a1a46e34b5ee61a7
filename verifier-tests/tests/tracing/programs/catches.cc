// guarded() returns 1 twice, and 10 three times from its handler.
#include "burn.h"

FRAME void risky(int item)
{
    if (item >= 2)
        throw item;
}

extern "C" FRAME long guarded(int item)
{
    try {
        risky(item);
    } catch (int) {
        return 10;
    }
    return 1;
}

int main()
{
    long sum = 0;
    for (int item = 0; item < 5; item++)
        sum += guarded(item);
    return sum != 32;
}
