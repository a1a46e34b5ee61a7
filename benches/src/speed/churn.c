/* Changes its code mappings as fast as it can, and prints how many changes it has made.
 * Usage: churn MODE MILLISECONDS. Built with -DLIBRARY, it is the library that it loads. */
#ifdef LIBRARY
int one(void)
{
    return 1;
}
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define PAGE 4096
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

typedef void relay(void (*)(void));

/* A function with a frame pointer, which calls its argument. */
#ifdef __aarch64__
static const unsigned code[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0000, 0xa8c17bfd, 0xd65f03c0};
#else
static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
#endif

static relay *regions[30000];
static int file = -1;

static void work(void)
{
    for (volatile int i = 0; i < 1000; i++) {
    }
}

static void generate(void *page)
{
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0);
    memcpy(page, code, sizeof code);
    __builtin___clear_cache(page, (char *)page + sizeof code);
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_EXEC) == 0);
}

/* Each region has a guard page, so that the kernel can't merge it with the next. */
static void make_regions(int count)
{
    for (int i = 0; i < count; i++) {
        void *page = mmap(NULL, 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(page != MAP_FAILED);
        generate(page);
        regions[i] = (relay *)page;
    }
}

static void *map_code(void)
{
    int flags = MAP_PRIVATE | (file < 0 ? MAP_ANONYMOUS : 0);
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, flags, file, file < 0 ? 0 : PAGE);
    CHECK(page != MAP_FAILED);
    return page;
}

static void load(long turn)
{
    void *library = dlopen("./churn.so", RTLD_NOW);
    CHECK(library && turn >= 0 && dlclose(library) == 0);
}

static void flip(long turn)
{
    generate((void *)regions[turn % 16]);
    regions[turn % 16](work);
}

static void flip_and_run(long turn)
{
    flip(turn);
    for (int i = 0; i < 50; i++)
        regions[turn % 16](work);
}

static void remap(long turn)
{
    CHECK(turn >= 0 && munmap(map_code(), PAGE) == 0);
}

static void call(long turn)
{
    regions[turn * 7919 % 20000](work);
}

static long milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    void (*change)(long) = load;
    if (strncmp(argv[1], "flip", 4) == 0) {
        make_regions(16);
        change = argv[1][4] ? flip_and_run : flip;
    } else if (strcmp(argv[1], "anonymous") == 0) {
        make_regions(30000);
        change = remap;
    } else if (strcmp(argv[1], "files") == 0) {
        CHECK((file = open("churn.so", O_RDONLY)) >= 0);
        for (int i = 0; i < 30000; i++)
            map_code();
        change = remap;
    } else if (strcmp(argv[1], "call") == 0) {
        make_regions(20000);
        change = call;
    }
    long turns = 0;
    for (long end = milliseconds() + atol(argv[2]); turns % 16 != 0 || milliseconds() < end; turns++)
        change(turns);
    printf("%ld\n", turns);
    return 0;
}
#endif
