/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * User stacks with no frame pointers, for your own BPF program. Written by `ehbpf embed`.
 *
 * Include this after vmlinux.h or <linux/bpf.h>, and link the object that came with it:
 *
 *     bpftool gen object linked.bpf.o yours.bpf.o ehbpf.bpf.o
 *
 * Load the result with the directory of `ehbpf attach --pin DIR` as its root for pinned maps.
 * User space may include this too, for the constants and their names.
 */
#ifndef EHBPF_H
#define EHBPF_H

/* @LIMITS@ */

/* How many bytes of BPF stack and call frames a caller may use, including its program's own. */
/* @LEFT@ */

/* Whether a stack is whole, or why it is not. */
/* @STATUSES@ */

/* Errors, which are returned negated. Each has the value of an errno. */
/* @ERRORS@ */

#ifdef __bpf__

#include <bpf/bpf_helpers.h>

/*
 * As bpf_get_stack: fills `buf` with the pc and then each return address, clears the rest, and
 * returns the bytes that hold frames or a negative error. `flags` is a number of frames to skip,
 * with BPF_F_USER_STACK or else for the kernel's own stack.
 */
#define ehbpf_get_stack(ctx, buf, size, flags) ehbpf_get_stack_status(ctx, buf, size, flags, 0)

/*
 * Defines a map for ehbpf_get_stackid. User space reads it as it would a BPF_MAP_TYPE_STACK_TRACE:
 * from a 32-bit id to `depth` addresses, filled up with zeros.
 */
#define EHBPF_STACK_MAP(name, entries, depth)      \
	struct {                                   \
		__uint(type, BPF_MAP_TYPE_HASH);   \
		__uint(max_entries, entries);      \
		__type(key, __u32);                \
		__type(value, __u64[depth]);       \
	} name SEC(".maps")

/*
 * As bpf_get_stackid: returns the stack's id in `map`, which is the address of an EHBPF_STACK_MAP,
 * or a negative error. If another stack has that id, BPF_F_REUSE_STACKID replaces it, and without
 * that flag the error is -EHBPF_EEXIST.
 */
#define ehbpf_get_stackid(ctx, map, flags) ehbpf_get_stackid_status(ctx, map, flags, 0)

/* Like ehbpf_get_stackid, and sets `*status` as ehbpf_get_stack_status does. */
#define ehbpf_get_stackid_status(ctx, map, flags, status) ({                                       \
	_Static_assert(EHBPF__NUMBER((map)->type) == BPF_MAP_TYPE_HASH,                            \
		       "define the map with EHBPF_STACK_MAP");                                     \
	_Static_assert(sizeof(*(map)->value) <= 8 * EHBPF_MAX_DEPTH,                               \
		       "the map's depth is above the --max-depth of `ehbpf embed`");               \
	static __u64 ehbpf__staged[EHBPF_SLOTS][sizeof(*(map)->value) / 8];                        \
	ehbpf__get_stackid(ctx, map, EHBPF__NUMBER((map)->max_entries), ehbpf__staged[0],          \
			   sizeof(*(map)->value), flags, status);                                  \
})

/* Names with two underscores are private to this header and its object, and may change. */
#define EHBPF__NUMBER(member) (sizeof(*(member)) / sizeof(**(member)))
/* Keeps the compiler from testing one copy of a value and using another. */
#define EHBPF__PIN(value) asm volatile("" : "+r"(value))

extern long ehbpf__claim(void);
extern long ehbpf__unwind(unsigned long slot, unsigned long skip, unsigned long room);
extern long ehbpf__frames(unsigned long slot);
extern long ehbpf__release(unsigned long slot);
extern long ehbpf__usdt_count(unsigned long cookie);
extern long ehbpf__usdt_argument(unsigned long cookie, unsigned long index, unsigned long *value);

/* Zeroes a buffer. A failed read clears its destination, and this address always fails. */
static __always_inline void ehbpf__clear(void *buf, __u32 size)
{
	bpf_probe_read_user(buf, size, (void *)-1L);
}

/* Returns `bytes`, computed so that the verifier can see that it is at most `size`. */
static __always_inline unsigned long ehbpf__within(unsigned long bytes, unsigned long size)
{
	if (__builtin_constant_p(size)) {
		EHBPF__PIN(bytes);
		return bytes > size ? size : bytes;
	}
	/* Linux 6.1 learns nothing from comparing two variables, but it can bound a difference. */
	unsigned long unused = size - bytes;
	EHBPF__PIN(unused);
	long used = size - (unused & 0x3fffffff);
	EHBPF__PIN(used);
	return used < 0 ? 0 : used;
}

/* `buf` must be zeroed. The copy is here because a global function's buffer has a fixed size. */
static __always_inline long ehbpf__user_stack(long slot, void *buf, __u32 size, __u64 flags,
					      __u32 *status)
{
	unsigned long skip = flags & BPF_F_SKIP_FIELD_MASK;
	long found = ehbpf__unwind(slot, skip, size / 8);
	if (found < 0)
		return found;
	if (status)
		*status = found >> EHBPF__STATUS_SHIFT;
	const void *frames = (const void *)(ehbpf__frames(slot) + 8 * skip);
	unsigned long bytes = 8 * (found & ((1L << EHBPF__STATUS_SHIFT) - 1));
	bpf_probe_read_kernel(buf, ehbpf__within(bytes, size), frames);
	return bytes;
}

static __always_inline long ehbpf__kernel_stack(void *ctx, void *buf, __u32 size, __u64 flags,
						__u32 *status)
{
	long bytes = bpf_get_stack(ctx, buf, size, flags);
	if (status && bytes >= 0)
		*status = bytes < size ? EHBPF_WHOLE : EHBPF_TOO_DEEP;
	return bytes;
}

/*
 * Like ehbpf_get_stack, and sets `*status` to EHBPF_WHOLE if the last frame is the thread's
 * outermost, else to the reason why it is not, or after an error to EHBPF_FAILED.
 */
static __always_inline long ehbpf_get_stack_status(void *ctx, void *buf, __u32 size, __u64 flags,
						   __u32 *status)
{
	if (status)
		*status = EHBPF_FAILED;
	if (!(flags & BPF_F_USER_STACK))
		return ehbpf__kernel_stack(ctx, buf, size, flags, status);

	ehbpf__clear(buf, size);
	if (size % 8 || flags & ~(__u64)(BPF_F_SKIP_FIELD_MASK | BPF_F_USER_STACK))
		return -EHBPF_EINVAL;
	long slot = ehbpf__claim();
	if (slot < 0)
		return slot;
	long bytes = ehbpf__user_stack(slot, buf, size, flags, status);
	ehbpf__release(slot);
	return bytes;
}

static __always_inline long ehbpf__intern(void *map, __u32 entries, const __u64 *frames,
					  __u32 size, __u64 flags)
{
	__u64 hash = 0;
	_Pragma("nounroll") for (__u32 i = 0; i < size / 8 && frames[i]; i++) {
		hash = (hash ^ frames[i]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 32;
	}
	__u32 id = hash % entries;

	/* This is an int because Linux 6.1 doesn't sign-extend an update's result. */
	int error;
	const __u64 *stored = bpf_map_lookup_elem(map, &id);
	if (!stored) {
		error = bpf_map_update_elem(map, &id, frames, BPF_NOEXIST);
		/* Another CPU may just have put the same stack there. */
		stored = error == -EHBPF_EEXIST ? bpf_map_lookup_elem(map, &id) : 0;
		if (!stored)
			return error ? (long)error : (long)id;
	}
	_Pragma("nounroll") for (__u32 i = 0; i < size / 8; i++) {
		if (stored[i] != frames[i])
			goto collision;
		if (!frames[i])
			break;
	}
	return id;

collision:
	if (!(flags & BPF_F_REUSE_STACKID))
		return -EHBPF_EEXIST;
	error = bpf_map_update_elem(map, &id, frames, BPF_ANY);
	return error ? (long)error : (long)id;
}

/* `staged` has a buffer of `size` bytes for each slot, which only the slot's holder uses. */
static __always_inline long ehbpf__get_stackid(void *ctx, void *map, __u32 entries, __u64 *staged,
					       __u32 size, __u64 flags, __u32 *status)
{
	if (status)
		*status = EHBPF_FAILED;
	if (flags & ~(__u64)(BPF_F_SKIP_FIELD_MASK | BPF_F_USER_STACK | BPF_F_FAST_STACK_CMP |
			     BPF_F_REUSE_STACKID))
		return -EHBPF_EINVAL;
	long slot = ehbpf__claim();
	if (slot < 0)
		return slot;

	long result = -EHBPF_ESIZES;
	unsigned long index = slot;
	EHBPF__PIN(index);
	if (index < EHBPF_SLOTS) {
		__u64 *frames = staged + index * (size / 8);
		if (flags & BPF_F_USER_STACK) {
			ehbpf__clear(frames, size);
			result = ehbpf__user_stack(slot, frames, size, flags, status);
		} else {
			result = ehbpf__kernel_stack(ctx, frames, size,
						     flags & BPF_F_SKIP_FIELD_MASK, status);
		}
		if (result >= 0)
			result = result ? ehbpf__intern(map, entries, frames, size, flags) : -EHBPF_EFAULT;
	}
	ehbpf__release(slot);
	if (status && result < 0)
		*status = EHBPF_FAILED;
	return result;
}

/*
 * The next three functions are for a program that ehbpf's Rust API has attached to a USDT probe.
 *
 * Returns the cookie that this probe was attached with.
 */
static __always_inline __u32 ehbpf_usdt_cookie(void *ctx)
{
	return bpf_get_attach_cookie(ctx);
}

/* Returns the probe's number of arguments, or -EHBPF_ESRCH if they aren't known. */
static __always_inline long ehbpf_usdt_arg_cnt(void *ctx)
{
	return ehbpf__usdt_count(bpf_get_attach_cookie(ctx));
}

/*
 * Sets `*value` to an argument, counted from 0 and extended to 64 bits as its type says. Returns 0,
 * or else clears `*value` and returns -EHBPF_ESRCH, -EHBPF_ENOENT or -EHBPF_EFAULT.
 */
static __always_inline long ehbpf_usdt_arg(void *ctx, __u64 index, long *value)
{
	*value = 0;
	return ehbpf__usdt_argument(bpf_get_attach_cookie(ctx), index, (unsigned long *)value);
}

#else /* user space */

/* Returns the name that ehbpf's own outputs use for a status, such as "no-cfi". */
static inline const char *ehbpf_status_name(unsigned status)
{
	switch (status) {
	/* @STATUS_NAMES@ */
	default: return "unknown";
	}
}

/* Describes a negative result of one of the BPF functions. */
static inline const char *ehbpf_strerror(long result)
{
	switch (-result) {
	/* @ERROR_TEXTS@ */
	default: return result < 0 ? "an error of a kernel helper" : "no error";
	}
}

#endif /* __bpf__ */
#endif /* EHBPF_H */
