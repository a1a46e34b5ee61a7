/* The program that the manual's examples profile. With `--forever`, it is the running process. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void *volatile reply;

__attribute__((noinline)) int parse(int size)
{
    volatile int sum = 0;
    for (int i = 0; i < 100 * size; i++)
        sum += i;
    return sum;
}

__attribute__((noinline)) void handle_request(int size)
{
    reply = malloc(size);
    if (parse(size) % 16)
        free(reply);
    close(open("/dev/null", O_RDONLY));
    usleep(1000);
}

int main(int argc, char **argv)
{
    int forever = argc > 1 && !strcmp(argv[1], "--forever");
    for (int i = 0; forever || clock() < CLOCKS_PER_SEC / 20; i++)
        handle_request(4096 + i % 64);
}
