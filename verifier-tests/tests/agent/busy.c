/* Spins under a hostile name until its parent is gone. The test renames `spin` too.
 * A file says that it has run for long enough to have been sampled. */
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

volatile unsigned long turns;

__attribute__((noinline)) void spin(void) {
    for (;;)
        turns++;
}

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "a\"\\\n<,}\033\377z");
    while (clock() < CLOCKS_PER_SEC / 100)
        continue;
    creat("busy.ran", 0600);
    spin();
}
