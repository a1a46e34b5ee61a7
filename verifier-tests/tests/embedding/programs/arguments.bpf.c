/* Notes how many arguments each USDT probe has, and its last one, by the probe's cookie. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "ehbpf.h"

char LICENSE[] SEC("license") = "GPL";

struct seen {
	long count, last, past_last;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 3);
	__type(key, __u32);
	__type(value, struct seen);
} seen SEC(".maps");

SEC("uprobe") int hit(void *ctx)
{
	__u32 cookie = ehbpf_usdt_cookie(ctx);
	struct seen *own = bpf_map_lookup_elem(&seen, &cookie);
	long none;

	if (!own)
		return 0;
	own->count = ehbpf_usdt_arg_cnt(ctx);
	ehbpf_usdt_arg(ctx, own->count - 1, &own->last);
	own->past_last = ehbpf_usdt_arg(ctx, own->count, &none);
	return 0;
}
