/* Uses all the stack and all the call frames that the header promises, and EXTRA_BYTES more. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "ehbpf.h"

char LICENSE[] SEC("license") = "GPL";

__u64 frames[16];

static __always_inline long use_all(void *ctx)
{
	long value;

	return ehbpf_get_stack(ctx, frames, sizeof(frames), BPF_F_USER_STACK) + ehbpf_usdt_arg(ctx, 0, &value);
}

SEC("uprobe") int stack(void *ctx)
{
	asm volatile("*(u64 *)(r10 - %0) = %1" : : "i"(EHBPF_STACK_LEFT + EXTRA_BYTES), "r"(0L));
	return use_all(ctx);
}

#define FRAMES EHBPF_FRAMES_LEFT
#define LEVEL(number, callee) \
	static __noinline long level##number(void *ctx) { return 1 + (FRAMES > number ? callee(ctx) : use_all(ctx)); }
LEVEL(5, use_all)
LEVEL(4, level5)
LEVEL(3, level4)
LEVEL(2, level3)

SEC("uprobe") int calls(void *ctx)
{
	return FRAMES > 1 ? level2(ctx) : use_all(ctx);
}
