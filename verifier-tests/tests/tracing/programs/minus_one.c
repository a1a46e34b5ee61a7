/* fetch() returns the int 100 a thousand times, and -1 once. */
#include "burn.h"

FRAME int fetch(int item) { return item == 500 ? -1 : 100; }

int main(void)
{
    for (int item = 0; item <= 1000; item++)
        fetch(item);
}
