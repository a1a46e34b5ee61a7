// unpack FILE: unpacks a cpio archive of the "newc" format into the current directory.
// FILE is the memory of a PCI device, which can be mapped but not read, so busybox can't do this.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// A header is a magic number and 13 fields of 8 hexadecimal digits.
enum { MAGIC_BYTES = 6, FIELD_BYTES = 8, HEADER_BYTES = MAGIC_BYTES + 13 * FIELD_BYTES };
enum { MODE = 1, FILE_SIZE = 6, NAME_SIZE = 11 };

static size_t field(const char *header, int index) {
    char digits[FIELD_BYTES + 1] = {0};
    memcpy(digits, header + MAGIC_BYTES + index * FIELD_BYTES, FIELD_BYTES);
    return strtoul(digits, NULL, 16);
}

static size_t padded(size_t size) { return (size + 3) & ~(size_t)3; }

static void create(const char *name, mode_t mode, const char *data, size_t size) {
    if (S_ISDIR(mode)) {
        if ((mkdir(name, 0) && errno != EEXIST) || chmod(name, mode & 07777)) err(1, "%s", name);
    } else if (S_ISLNK(mode)) {
        if (symlink(strndup(data, size), name)) err(1, "%s", name);
    } else {
        // The name may be taken by a link to busybox, which must not be overwritten.
        unlink(name);
        int file = creat(name, mode & 07777);
        if (file < 0 || write(file, data, size) != (ssize_t)size || close(file)) err(1, "%s", name);
    }
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: unpack FILE");
    struct stat status;
    int archive = open(argv[1], O_RDONLY);
    if (archive < 0 || fstat(archive, &status)) err(1, "%s", argv[1]);
    const char *header = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, archive, 0);
    if (header == MAP_FAILED) err(1, "%s", argv[1]);
    umask(0);
    for (;;) {
        if (memcmp(header, "070701", MAGIC_BYTES)) errx(1, "%s is not a cpio archive", argv[1]);
        const char *name = header + HEADER_BYTES;
        if (!strcmp(name, "TRAILER!!!")) return 0;
        const char *data = header + padded(HEADER_BYTES + field(header, NAME_SIZE));
        create(name, field(header, MODE), data, field(header, FILE_SIZE));
        header = data + padded(field(header, FILE_SIZE));
    }
}
