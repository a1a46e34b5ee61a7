/* Changes its code as each line of input says, and answers with the address of the new code.
 *   open PATH    closes the last library and loads this one
 *   close        only closes it
 *   jit NAME     gives its page of generated code this name in the perf map
 *   dual NAME    does so for a page that a file in memory backs, as some JITs have */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void)
{
    char line[256], word[256], path[64];
    void *library = NULL;
    void *page = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int file = memfd_create("jit", 0);
    if (ftruncate(file, 4096))
        return 1;
    void *dual = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    while (fgets(line, sizeof line, stdin)) {
        void *code = NULL;
        if (sscanf(line, "jit %s", word) == 1 || sscanf(line, "dual %s", word) == 1) {
            FILE *map = fopen(path, "a");
            fprintf(map, "%p 10 %s\n", code = line[0] == 'j' ? page : dual, word);
            fclose(map);
        } else {
            if (library)
                dlclose(library);
            library = sscanf(line, "open %s", word) == 1 ? dlopen(word, RTLD_NOW) : NULL;
            code = library ? *(void **)dlsym(library, "entry") : NULL;
        }
        printf("%lx\n", (unsigned long)code);
        fflush(stdout);
    }
    unlink(path);
}
