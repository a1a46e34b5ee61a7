/* Each name says what the code should show of the first argument, or of the result. */
#include <stdbool.h>

volatile long sink;
long elsewhere(long);

int half_argument_stored(int value) { return sink = value, 0; }
int half_argument_added(int value, int other) { return value + 2 * other + 1; }
void whole_argument_shifted(unsigned long size) { sink = size / 2; }
long whole_argument_kept(long size) { return elsewhere(0) + size; }
int whole_argument_loaded(int *pointer) { return *pointer; }
long unknown_argument_passed(long size) { return size & 1 ? 0 : elsewhere(size); }
void unknown_argument_stored(long size) { sink = size; }

long whole_result_or_zero(long value) { return sink ? 0 : value * 3; }
int unknown_result_error(long *size) { return sink ? -1 : *size; }
long unknown_result_called(void) { return elsewhere(0); }
int unknown_result_condition(long *value) { return *value == sink; }
#ifdef __x86_64__
long unknown_result_unsigned(void) { return 3000000000; }
bool boolean_result(long *value) { return *value + sink != 77; }
#endif
