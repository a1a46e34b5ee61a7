/* Indirect calls, indirect tail calls and returns, for a compiler to turn into retpolines. */
#define FRAME static __attribute__((noinline))

FRAME int target(int n)
{
    return n + 1;
}

static int (*volatile pointer)(int) = target;

FRAME int jumps(int n)
{
    return pointer(n);
}

FRAME int calls(int n)
{
    volatile int room[20];
    room[n] = pointer(n);
    return jumps(n) + room[n];
}

int main(void)
{
    int sum = 0;
    for (int n = 0; n < 20; n++)
        sum += calls(n);
    return sum != 420;
}
