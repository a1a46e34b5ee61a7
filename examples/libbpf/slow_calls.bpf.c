/* Times each call of a function, and counts the slow ones by the stack that they return to. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "ehbpf.h"
#include "slow_calls.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

const volatile __u64 slow_ns;

EHBPF_STACK_MAP(stacks, 16384, DEPTH);

/* When each thread's call began. Of recursive calls, only the innermost is timed. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 16384);
	__type(key, __u64);
	__type(value, __u64);
} began SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, struct site);
	__type(value, __u64);
} counts SEC(".maps");

SEC("uprobe")
int enter(void *ctx)
{
	__u64 thread = bpf_get_current_pid_tgid(), now = bpf_ktime_get_ns();

	bpf_map_update_elem(&began, &thread, &now, BPF_ANY);
	return 0;
}

SEC("uretprobe")
int leave(void *ctx)
{
	__u64 thread = bpf_get_current_pid_tgid(), zero = 0;
	__u64 *start = bpf_map_lookup_elem(&began, &thread);

	if (!start)
		return 0;
	__u64 took = bpf_ktime_get_ns() - *start;
	bpf_map_delete_elem(&began, &thread);
	if (took < slow_ns)
		return 0;

	struct site site;
	site.stack = ehbpf_get_stackid_status(ctx, &stacks, BPF_F_USER_STACK, &site.status);
	bpf_map_update_elem(&counts, &site, &zero, BPF_NOEXIST);
	__u64 *count = bpf_map_lookup_elem(&counts, &site);
	if (count)
		__sync_fetch_and_add(count, 1);
	return 0;
}
