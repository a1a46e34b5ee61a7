/* Arguments and results whose registers hold more, or less, than their values. */
#include <stdbool.h>

#include "burn.h"

#define THREE_BILLION 3000000000u
/* What a caller may leave in the part of a register that the value doesn't use. */
#define JUNK 0x1234567800000000

typedef const signed char small;
enum verdict { REFUSED = -2, GRANTED = 5 };

static volatile long sink;

FRAME unsigned large(void) { return THREE_BILLION; }
FRAME enum verdict judge(int item) { return item ? GRANTED : REFUSED; }
FRAME bool is_set(const long *value) { return *value + sink != 77; }
FRAME long tripled(long value) { return 3 * value; }
FRAME double halved(long value) { return value / 2.0; }

FRAME void takes_int(int value) { sink = value; }
FRAME void takes_size(unsigned long size) { sink = size / 2; }
FRAME void takes_many(double first, small second, float third, unsigned short fourth)
{
    sink = first + second + third + fourth;
}

int main(void)
{
    void (*volatile int_from_long)(long) = (void *)takes_int;
    void (*volatile many_from_longs)(double, long, float, long) = (void *)takes_many;
    long value = JUNK;
    large();
    halved(value);
    judge(0), judge(1), judge(1);
    is_set(&value), is_set(&value);
    tripled(THREE_BILLION / 3), tripled(-1);
    int_from_long(JUNK | 20), int_from_long(JUNK | 0xffffffff);
    takes_size(THREE_BILLION), takes_size(2ul * THREE_BILLION);
    many_from_longs(1, JUNK | 100, 1, JUNK | 60000), many_from_longs(1, -100, 1, 1);
}
