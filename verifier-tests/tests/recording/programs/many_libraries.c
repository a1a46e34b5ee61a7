/* Burns through each library in turn, with its thread named after the library. */
#include "burn.h"
#include <dlfcn.h>
#include <string.h>
#include <sys/prctl.h>

typedef void relay(void (*)(long), long);

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        relay *const *entry = dlsym(dlopen(argv[i], RTLD_NOW), "entry");
        CHECK(entry && prctl(PR_SET_NAME, strrchr(argv[i], '/') + 1) == 0);
        (*entry)(burn, 4);
    }
    return 0;
}
