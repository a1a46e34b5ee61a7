// Calls each function once. Their names are of every kind that a probe may be given.
#include <stdexcept>

#define FRAME __attribute__((noipa))

namespace shop {
FRAME int price(int item) { return item + 1; }
FRAME int price(const char *item) { return *item; }

struct Cart {
    FRAME int operator*() { return 3; }
    FRAME int operator*=(int by) { return by; }
};

// Its unlikely half is a symbol of its own, which ends in `.cold`.
FRAME int check(int item)
{
    if (item > 0)
        throw std::range_error("none left");
    return item;
}
} // namespace shop

extern "C" {
FRAME int pick_plain(void) { return 1; }
FRAME int pick_fast(void) { return 2; }
int pick_alias(void) noexcept __attribute__((alias("pick_fast")));

static volatile bool is_fast = true;
FRAME decltype(&pick_plain) pick_resolver(void) { return is_fast ? pick_fast : pick_plain; }
int pick(void) __attribute__((ifunc("pick_resolver")));

// Only a clone of it is left, without its second parameter.
static __attribute__((noinline)) int cloned(volatile bool *flag, int constant) { return *flag + constant; }
}

int main()
{
    shop::Cart cart;
    int sum = shop::price(1) + shop::price("a") + *cart + (cart *= 2) + pick() + cloned(&is_fast, 5);
    try {
        shop::check(1);
    } catch (const std::range_error &) {
        return sum != 112;
    }
    return 1;
}
