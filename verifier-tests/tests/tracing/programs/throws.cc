// parse() returns 100 four times, and throws once.
#include "burn.h"
#include <stdexcept>

extern "C" FRAME long parse(int item)
{
    if (item == 3)
        throw std::runtime_error("bad item");
    return 100;
}

int main()
{
    for (int item = 0; item < 5; item++) {
        try {
            parse(item);
        } catch (const std::exception &) {
        }
    }
}
