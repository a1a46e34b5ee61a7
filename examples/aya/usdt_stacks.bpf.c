/* Counts the hits of USDT probes, and adds up their first argument, by probe and stack. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "ehbpf.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* These two structs and the stack depth must match src/main.rs. */
struct site {
	__u32 probe;
	__u32 status;
	/* An id in `stacks`, or a negative error. */
	__s64 stack;
};

struct total {
	__u64 hits;
	__s64 sum;
};

EHBPF_STACK_MAP(stacks, 16384, 127);

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, struct site);
	__type(value, struct total);
} totals SEC(".maps");

SEC("uprobe")
int hit(void *ctx)
{
	struct site site = { .probe = ehbpf_usdt_cookie(ctx) };
	struct total none = {}, *total;
	long first;

	/* `first` is 0 for a probe with no arguments. */
	ehbpf_usdt_arg(ctx, 0, &first);
	site.stack = ehbpf_get_stackid_status(ctx, &stacks, BPF_F_USER_STACK, &site.status);

	bpf_map_update_elem(&totals, &site, &none, BPF_NOEXIST);
	total = bpf_map_lookup_elem(&totals, &site);
	if (total) {
		__sync_fetch_and_add(&total->hits, 1);
		__sync_fetch_and_add(&total->sum, first);
	}
	return 0;
}
