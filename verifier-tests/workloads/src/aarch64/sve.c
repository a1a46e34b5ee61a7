/* Frames whose size is a multiple of the vector length, which each of two threads sets for itself. */
#include <arm_sve.h>
#include <pthread.h>
#include <sys/prctl.h>

#include "burn.h"

static long ms;

FRAME void spills_vectors(void)
{
    svint64_t first = svdup_s64(1), second = svdup_s64(2), third = svdup_s64(3);
    KEEP(&first);
    KEEP(&second);
    KEEP(&third);
    burn(ms);
}

FRAME void *with_length(void *bytes)
{
    CHECK(prctl(PR_SVE_SET_VL, bytes) >= 0);
    spills_vectors();
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    ms = duration_ms(argc, argv) / 3;
    spills_vectors();
    CHECK(pthread_create(&thread, NULL, with_length, (void *)128) == 0);
    with_length((void *)16);
    CHECK(pthread_join(thread, NULL) == 0);
    return 0;
}
