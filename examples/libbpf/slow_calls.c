/*
 * Counts the calls of a function that take too long, by stack, until it is interrupted.
 *
 *     ehbpf attach --pin /sys/fs/bpf/ehbpf -p 1234 &
 *     slow_calls /sys/fs/bpf/ehbpf 1234 ./server parse 1000
 */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "ehbpf.h"
#include "slow_calls.h"
#include "slow_calls.skel.h"

/* Prints a line for each frame with `ehbpf symbolize`. Here they are all return addresses. */
static int print_frames(int pid, const __u64 *frames)
{
	char command[80];

	snprintf(command, sizeof(command), "ehbpf symbolize --return-addresses -p %d", pid);
	fflush(stdout);
	FILE *names = popen(command, "w");
	if (!names)
		return -1;
	for (int i = 0; i < DEPTH && frames[i]; i++)
		fprintf(names, "%llx\n", frames[i]);
	return pclose(names);
}

static int print_counts(struct slow_calls *bpf, int pid)
{
	int counts = bpf_map__fd(bpf->maps.counts), stacks = bpf_map__fd(bpf->maps.stacks);
	int failed = 0;
	struct site site;

	for (void *last = NULL; !bpf_map_get_next_key(counts, last, &site); last = &site) {
		__u64 count = 0, frames[DEPTH];

		bpf_map_lookup_elem(counts, &site, &count);
		if (site.stack < 0) {
			printf("\n%llu slow calls, no stack: %s\n", count, ehbpf_strerror(site.stack));
			continue;
		}
		printf("\n%llu slow calls, %s\n", count, ehbpf_status_name(site.status));
		failed |= bpf_map_lookup_elem(stacks, &site.stack, frames) || print_frames(pid, frames);
	}
	return failed;
}

int main(int argc, char **argv)
{
	if (argc != 6) {
		fprintf(stderr, "usage: %s PIN_DIR PID BINARY FUNCTION MICROSECONDS\n", argv[0]);
		return 2;
	}
	const char *binary = argv[3];
	int pid = atoi(argv[2]), signal;

	/* The unwinder's maps are those that `ehbpf attach` has pinned there. */
	LIBBPF_OPTS(bpf_object_open_opts, options, .pin_root_path = argv[1]);
	struct slow_calls *bpf = slow_calls__open_opts(&options);
	if (!bpf)
		return 1;
	bpf->rodata->slow_ns = 1000 * strtoull(argv[5], NULL, 10);
	if (slow_calls__load(bpf))
		return 1;

	LIBBPF_OPTS(bpf_uprobe_opts, entry, .func_name = argv[4]);
	LIBBPF_OPTS(bpf_uprobe_opts, exit, .func_name = argv[4], .retprobe = true);
	bpf->links.leave = bpf_program__attach_uprobe_opts(bpf->progs.leave, pid, binary, 0, &exit);
	bpf->links.enter = bpf_program__attach_uprobe_opts(bpf->progs.enter, pid, binary, 0, &entry);
	if (!bpf->links.enter || !bpf->links.leave)
		return 1;

	sigset_t endings;
	sigemptyset(&endings);
	sigaddset(&endings, SIGINT);
	sigaddset(&endings, SIGTERM);
	sigprocmask(SIG_BLOCK, &endings, NULL);
	fprintf(stderr, "tracing; press Ctrl-C to stop\n");
	sigwait(&endings, &signal);

	slow_calls__detach(bpf);
	int failed = print_counts(bpf, pid);
	slow_calls__destroy(bpf);
	return failed;
}
