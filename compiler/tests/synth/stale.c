/* FIRST sets the size of one frame, and SHIFT moves all the code. */
#define FRAME(name, size)                                    \
    __attribute__((noipa)) void name(void (*next)(char *))   \
    {                                                        \
        char room[size];                                     \
        next(room);                                          \
    }

#if SHIFT
FRAME(inserted, 5000)
#endif
FRAME(first, FIRST)
FRAME(second, 300)
#define FOUR(name) FRAME(name##0, 16) FRAME(name##1, 600) FRAME(name##2, 48) FRAME(name##3, 900)
FOUR(a) FOUR(b) FOUR(c) FOUR(d) FOUR(e)

void _start(void)
{
    __builtin_trap();
}
