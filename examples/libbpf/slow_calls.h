/* What the BPF program and its loader share. */
#pragma once

#define DEPTH 127

/* The key of a count. */
struct site {
	/* An id in `stacks`, or a negative error. */
	int stack;
	unsigned status;
};
