/* Spins under a hostile name until its parent is gone. The test renames `spin` too.
 * A file says that it has run for long enough to have been sampled. */
#include <fcntl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

volatile unsigned long turns;

__attribute__((noinline)) void spin(void) {
    while (++turns % 10000000 != 0)
        continue;
}

int main(void) {
    pid_t parent = getppid();
    prctl(PR_SET_NAME, "a\"\\\n<,}\033\377z");
    while (clock() < CLOCKS_PER_SEC / 20)
        spin();
    creat("busy.ran", 0600);
    while (getppid() == parent)
        spin();
}
