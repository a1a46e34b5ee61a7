// Each form of `new` and `delete`. With an argument, exceptions and a cancellation pass through `new` too.
#include <new>
#include <pthread.h>

#include "planted.h"

constexpr std::align_val_t WIDE{64};
static volatile size_t too_much = size_t(1) << 62;

extern "C" FRAME void tidy()
{
    TIDY(operator new(100), operator delete(p));
    TIDY(operator new[](100), operator delete[](p));
    TIDY(operator new(100), operator delete(p, 100));
    TIDY(operator new[](100), operator delete[](p, 100));
    TIDY(operator new(100, std::nothrow), operator delete(p, std::nothrow));
    TIDY(operator new[](100, std::nothrow), operator delete[](p, std::nothrow));
    TIDY(operator new(128, WIDE), operator delete(p, WIDE));
    TIDY(operator new[](128, WIDE), operator delete[](p, WIDE));
    TIDY(operator new(128, WIDE), operator delete(p, 128, WIDE));
    TIDY(operator new[](128, WIDE), operator delete[](p, 128, WIDE));
    TIDY(operator new(128, WIDE, std::nothrow), operator delete(p, WIDE, std::nothrow));
    TIDY(operator new[](128, WIDE, std::nothrow), operator delete[](p, WIDE, std::nothrow));
}

extern "C" FRAME void leaky()
{
    LEAK(1, operator new(1));
    LEAK(2, operator new[](2));
    LEAK(4, operator new(4, std::nothrow));
    LEAK(8, operator new[](8, std::nothrow));
    LEAK(64, operator new(64, WIDE));
    LEAK(128, operator new[](128, WIDE));
    LEAK(256, operator new(256, WIDE, std::nothrow));
    LEAK(5120000, operator new[](5120000, WIDE, std::nothrow));
}

// What is allocated further down the stack after an exception is no part of the call that threw.
FRAME static void further_down()
{
    volatile char room[4096];
    room[0] = 0;
    leaky();
    (void)room[0];
}

static bool was_destroyed;

static void *cancelled(void *)
{
    struct Guard {
        ~Guard() { was_destroyed = true; }
    } guard;
    kept = operator new(too_much);
    return nullptr;
}

static void unwind()
{
    for (int i = 0; i < 3; i++) {
        try {
            kept = operator new(too_much);
            CHECK(!"new returned");
        } catch (const std::bad_alloc &) {
        }
        further_down();
    }
    std::set_new_handler([] {
        pthread_cancel(pthread_self());
        pthread_testcancel();
    });
    pthread_t thread;
    CHECK(pthread_create(&thread, nullptr, cancelled, nullptr) == 0);
    CHECK(pthread_join(thread, nullptr) == 0 && was_destroyed);
}

int main(int argc, char **)
{
    tidy();
    leaky();
    if (argc > 1)
        unwind();
    PRINT_DUE();
}
