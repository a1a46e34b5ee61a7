/* Functions of the shapes that make their ends hard to find. */
#include <stdlib.h>

#define FUNCTION __attribute__((noinline, used)) static

int outside(int, ...);

FUNCTION int leaf(int n) { return n * n + 3; }

FUNCTION int tail_call(int n) { return leaf(n + 1); }

FUNCTION void never_returns(int n) {
    outside(n);
    abort();
}

FUNCTION int loop(const int *values, int count) {
    int sum = outside(count);
    for (int i = 0; i < count; i++)
        sum += values[i] > 7 ? outside(values[i]) : i;
    return sum;
}

FUNCTION int many_arguments(int n) {
    n += outside(n);
    n += outside(n, 1, 2, 3, 4, 5, 6, 7, 8, 9, n);
    return outside(n) + 1;
}

FUNCTION int cases(int n) {
    int result = outside(n);
    switch (n) {
    case 0: result += outside(3); break;
    case 1: result -= outside(5, n); break;
    case 2: result *= outside(8); break;
    case 3: result ^= 99; break;
    case 4: result |= outside(13, result); break;
    case 5: result = 7; break;
    }
    return outside(result) + 1;
}

FUNCTION int early_return(int n) {
    if (n < 0)
        return 0;
    return outside(n) + outside(n + 1);
}
