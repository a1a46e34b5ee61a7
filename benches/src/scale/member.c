/* The processes of the scale benchmarks. The first argument says what to do. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* 4,000 rows, as in a small program, and a CFA offset that is patched to differ in each copy. */
__asm__(".text; .cfi_startproc; .rept 2000; push %rax; .cfi_adjust_cfa_offset 8; pop %rax;"
        ".cfi_adjust_cfa_offset -8; .endr; .cfi_def_cfa_offset 0x1ffff8; nop; .cfi_endproc");

static long cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void burn(long ns)
{
    for (long end = cpu_ns() + ns; cpu_ns() < end;)
        for (volatile int i = 0; i < 10000; i++)
            ;
}

/* Signals that this process is ready, and waits for the end of its input. */
static void meet(void)
{
    char byte = '\n';
    if (write(1, &byte, 1) != 1 || read(0, &byte, 1) != 0)
        exit(1);
}

static void start(int copy, const char *mode)
{
    char path[32];
    snprintf(path, sizeof path, "./copy%d", copy);
    if (fork() == 0) {
        execl(path, path, mode, NULL);
        _exit(1);
    }
}

static void reap(void)
{
    for (int status; wait(&status) > 0;)
        if (status != 0)
            exit(1);
}

int main(int argc, char **argv)
{
    int count = argc > 2 ? atoi(argv[2]) : 0, copies = argc > 3 ? atoi(argv[3]) : 1;
    if (strcmp(argv[1], "crowd") == 0) {
        for (int i = 0; i < count; i++)
            start(i % copies, "wait");
        reap();
    } else if (strcmp(argv[1], "wait") == 0) {
        meet();
        burn(3000000);
    } else if (strcmp(argv[1], "churn") == 0) {
        for (int i = 0; i < count; i++) {
            start(i % copies, "exit");
            reap();
        }
        meet();
    }
    return 0;
}
