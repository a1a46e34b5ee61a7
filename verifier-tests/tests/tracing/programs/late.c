/* A library with a probe, and with one function in two versions. */
#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

#define FRAME __attribute__((noipa))

__attribute__((section(".probes"), visibility("hidden"))) volatile unsigned short late_work_semaphore;

__attribute__((symver("step@@NEW"))) FRAME int new_step(void)
{
    return 2;
}

__attribute__((symver("step@OLD"))) FRAME int old_step(void)
{
    return new_step() - 1;
}

FRAME void late_work(void)
{
    if (late_work_semaphore)
        DTRACE_PROBE(late, work);
    old_step();
    new_step();
}
