/* Forks workers that rewrite their command lines, as a database's or a web server's do.
 * With a third argument, each then waits for a while. */
#include "common.h"
#include <string.h>
#include <sys/wait.h>

#define US 100000

FRAME void as_parent(void) { spend(US); }
FRAME void as_idle(void) { spend(US); }
FRAME void as_busy(void) { spend(US); }

/* A long title runs on into the environment. */
static void set_title(char **argv, size_t room, const char *title)
{
    memset(argv[0], 0, room);
    strcpy(argv[0], title);
}

int main(int argc, char **argv)
{
    size_t room = strchr(argv[argc - 1], 0) - argv[0];
    for (int i = 0; i < 2; i++) {
        if (!fork()) {
            as_parent();
            set_title(argv, room, i ? "b: idle" : "a: idle");
            as_idle();
            set_title(argv, room, i ? "b: a title that is longer than the arguments" : "a: busy");
            as_busy();
            if (argc > 3)
                sleep(3);
            _exit(0);
        }
        wait(0);
    }
}
