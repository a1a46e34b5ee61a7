/* Keeps parts of the kernel busy. */
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "modes.h"

/* This call changes nothing, so much of its time is in our hook. */
FRAME void hooks(UNUSED char **arguments)
{
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    burn(200);
    usleep(300000);
    REPEAT_FOR(600)
        for (int i = 0; i < 100; i++)
            syscall(SYS_mremap, page, 1, 1, 0);
}

FRAME void attributes(char **arguments)
{
    REPEAT_FOR(900)
        for (int i = 0; i < 20; i++)
            CHECK(chmod(arguments[0], 0755) == 0);
}

/* Gives ksmd pages to scan. */
FRAME void mergeable(UNUSED char **arguments)
{
    long bytes = 1 << 20;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(madvise(memory, bytes, MADV_MERGEABLE) == 0);
    usleep(900000);
}

int main(UNUSED int argc, char **argv)
{
    MODE(hooks) MODE(attributes) MODE(mergeable)
    return 2;
}
