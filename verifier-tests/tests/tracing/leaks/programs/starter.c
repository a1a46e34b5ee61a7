/* starter HOW FILE: runs the code of a file, in each way that there is. */
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/syscall.h>

#include "planted.h"

int main(int argc, char **argv)
{
    CHECK(argc >= 3);
    const char *how = argv[1], *file = argv[2];
    pid_t child;
    if (strcmp(how, "dlopen-later") == 0) {
        CHECK(write(1, "\n", 1) == 1 && getchar() != 0);
        how = "dlopen";
    }
    if (strcmp(how, "dlopen") == 0)
        return !dlopen(file, RTLD_NOW);
    if (strcmp(how, "spawn") == 0)
        return posix_spawn(&child, file, NULL, NULL, argv + 2, environ) != 0 || wait(NULL) < 0;
    if (strcmp(how, "fexecve") == 0)
        fexecve(open(file, O_RDONLY), argv + 2, environ);
    if (strcmp(how, "execveat") == 0)
        execveat(open(".", O_PATH), file, argv + 2, environ, 0);
    if (strcmp(how, "syscall") == 0)
        syscall(SYS_execve, file, argv + 2, environ);
    return 1;
}
