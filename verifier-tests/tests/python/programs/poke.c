#include <unistd.h>

/* Calls getppid while a word of memory has another value. */
void poke(volatile long *word, long value)
{
	long old = *word;

	*word = value;
	getppid();
	*word = old;
}
