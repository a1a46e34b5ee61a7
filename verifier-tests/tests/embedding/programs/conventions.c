/*
 * conventions PIN_DIR PART...: probes itself, and holds each stack against libgcc's unwinder.
 * It has no frame pointers. Prints a line for each check, and fails if any does.
 * conventions PIN_DIR load OBJECT: only takes another object through the verifier.
 */
#define _GNU_SOURCE
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "conventions.h"
#include "conventions.skel.h"
#include "ehbpf.h"

#define FUNCTION __attribute__((noipa))
#define USER BPF_F_USER_STACK
#define ALL (8 * WORDS)

static struct conventions *bpf;
static struct answer *answer;
static int failures;

struct truth {
	int count;
	__u64 frames[WORDS];
};

/* The true stack at the last `ask`. Its first frame is another call in `innermost`. */
static struct truth truth;

static _Unwind_Reason_Code note(struct _Unwind_Context *context, void *data)
{
	struct truth *found = data;

	if (_Unwind_GetIP(context) && found->count < WORDS)
		found->frames[found->count++] = _Unwind_GetIP(context);
	return _URC_NO_REASON;
}

static void check(int holds, const char *what)
{
	printf("%s: %s\n", holds ? "ok" : "FAILED", what);
	if (holds)
		return;
	failures++;
	printf("  result %ld (%s), %s\n", answer->result, ehbpf_strerror(answer->result),
	       ehbpf_status_name(answer->status));
	for (int i = 0; i < truth.count + 2 && i < WORDS; i++)
		printf("  %16llx %16llx\n", answer->frames[i], truth.frames[i]);
}

/* The triggers. Each arms the request, and returns once it has been answered. */
FUNCTION void probed(void) { asm volatile(""); }
FUNCTION static void call(void) { bpf->bss->request.armed = 1; probed(); }
FUNCTION static void enter_kernel(void) { bpf->bss->request.armed = 1; getppid(); }
FUNCTION static void spin(void) { for (bpf->bss->request.armed = 1; bpf->bss->request.armed;) ; }

/* Its unwind information puts its caller's frame far above the stack. */
FUNCTION static void call_from_nowhere(void)
{
	asm volatile(".cfi_adjust_cfa_offset 0x40000000");
	call();
	asm volatile(".cfi_adjust_cfa_offset -0x40000000");
}

FUNCTION static void innermost(void (*trigger)(void))
{
	memset(&truth, 0, sizeof(truth));
	_Unwind_Backtrace(note, &truth);
	trigger();
}

FUNCTION static void descend(int depth, void (*trigger)(void))
{
	volatile char sized_at_run_time[depth + 1];

	sized_at_run_time[0] = 0;
	depth ? descend(depth - 1, trigger) : innermost(trigger);
	(void)sized_at_run_time[0];
}

FUNCTION static long ask(void (*trigger)(void), enum kind kind, __u32 size, __u64 flags)
{
	memset(answer, 0xff, sizeof(*answer));
	bpf->bss->request = (struct request){ .flags = flags, .size = size, .kind = kind };
	descend(3, trigger);
	return answer->result;
}

/* Whether these are `inner` frames from `innermost` on, then its true callers, then zeros. */
static int is_true(const __u64 *frames, int inner)
{
	int count = inner + truth.count - 1;

	for (int i = count; i < WORDS; i++)
		if (frames[i])
			return 0;
	return truth.count > 6 && !memcmp(frames + inner, truth.frames + 1, 8 * (truth.count - 1));
}

static int is_whole(int inner)
{
	return answer->result == 8 * (inner + truth.count - 1) && answer->status == EHBPF_WHOLE &&
	       is_true(answer->frames, inner);
}

static struct bpf_link *must(struct bpf_link *link)
{
	if (!link)
		exit(1);
	return link;
}

static struct bpf_link *uprobe(struct bpf_program *program, const char *name, bool at_return, int cookie)
{
	LIBBPF_OPTS(bpf_uprobe_opts, options, .func_name = name, .retprobe = at_return, .bpf_cookie = cookie);
	return must(bpf_program__attach_uprobe_opts(program, 0, "/proc/self/exe", 0, &options));
}

static struct bpf_link *clock_event(struct bpf_program *program, __u64 period_ns)
{
	struct perf_event_attr event = { .size = sizeof(event), .type = PERF_TYPE_SOFTWARE,
					 .config = PERF_COUNT_SW_CPU_CLOCK, .sample_period = period_ns };
	return must(bpf_program__attach_perf_event(program, syscall(SYS_perf_event_open, &event, 0, -1, -1, 0)));
}

static void ask_until_ready(void (*trigger)(void))
{
	for (int i = 0; i < 6000 && ask(trigger, BYTES, ALL, USER) >= 0 && answer->status == EHBPF_NOT_READY; i++)
		usleep(10000);
}

/* We have only just started, so the maps may be behind. */
static void wait_until_ready(void)
{
	struct bpf_link *link = uprobe(bpf->progs.on_uprobe, "probed", false, 0);

	ask_until_ready(call);
	bpf_link__destroy(link);
}

typedef void relay(void (*)(void));
static relay *late_code;

#ifdef __aarch64__
/* On aarch64, only a caller with a frame record can be found above a JIT's frame. */
__attribute__((optimize("no-omit-frame-pointer", "no-optimize-sibling-calls")))
#endif
FUNCTION static void call_through_late_code(void) { late_code(call); }

/* What a JIT might write. It is run from a copy. */
__attribute__((used, section("jit"), optimize("no-omit-frame-pointer", "no-optimize-sibling-calls")))
static void jit_template(void (*callee)(void))
{
	volatile char needs_a_frame[16];

	needs_a_frame[0] = 0;
	callee();
	(void)needs_a_frame[0];
}

/* Code that comes after `ready`: a library, a JIT's, and that moved elsewhere. */
static void late(void)
{
	extern char __start_jit[], __stop_jit[];
	struct bpf_link *link = uprobe(bpf->progs.on_uprobe, "probed", false, 0);

	late_code = (relay *)dlsym(dlopen("librelay.so", RTLD_NOW), "relay");
	ask_until_ready(call_through_late_code);
	check(is_whole(5), "late library");

	size_t page = getpagesize();
	char *code = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(code, __start_jit, __stop_jit - __start_jit);
	__builtin___clear_cache(code, code + page);
	mprotect(code, page, PROT_READ | PROT_EXEC);
	/* This waits until ehbpf has surely handled the mapping's record. */
	usleep(100000);
	late_code = (relay *)code;
	ask_until_ready(call_through_late_code);
	check(is_whole(5), "JIT");

	late_code = mremap(code, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, code + page);
	ask_until_ready(call_through_late_code);
	check(is_whole(5), "moved code");
	bpf_link__destroy(link);
}

/* Our parent, `ehbpf attach`, is stopped, so a library has a table only if it had one already. */
static void unattended(int is_preloaded)
{
	wait_until_ready();
	struct bpf_link *link = uprobe(bpf->progs.on_uprobe, "probed", false, 0);

	kill(getppid(), SIGSTOP);
	usleep(50000);
	late_code = (relay *)dlsym(dlopen("librelay.so", RTLD_NOW), "relay");
	ask(call_through_late_code, BYTES, ALL, USER);
	kill(getppid(), SIGCONT);
	if (is_preloaded)
		check(is_whole(5), "preloaded");
	else
		check(answer->status == EHBPF_NOT_READY, "not preloaded");
	bpf_link__destroy(link);
}

static void buffers(void)
{
	ask(call, BYTES, ALL, USER);
	check(is_whole(3) && answer->frames[0] == (__u64)probed, "uprobe");
	struct answer whole = *answer;
	int count = whole.result / 8;

	ask(call, BYTES, ALL, USER | 2);
	check(is_whole(1) && answer->frames[0] == whole.frames[2], "skip");
	check(ask(call, BYTES, ALL, USER | count) == 0 && !answer->frames[0], "skip all");
	check(ask(call, BYTES, ALL, USER | (count + 1)) == -EFAULT && !answer->frames[WORDS - 1] &&
	      answer->status == EHBPF_FAILED, "skip too many");
	check(ask(call, BYTES, 8 * count, USER) == 8 * count && answer->status == EHBPF_WHOLE &&
	      answer->frames[count] == -1ULL, "exact fit");
	check(ask(call, BYTES, 24, USER | 1) == 24 && answer->status == EHBPF_TOO_DEEP &&
	      !memcmp(answer->frames, whole.frames + 1, 24) && answer->frames[3] == -1ULL, "small buffer");
	check(ask(call, BYTES, 12, USER) == -EINVAL && !answer->frames[0], "odd size");
	check(ask(call, BYTES, ALL, USER | BPF_F_REUSE_STACKID) == -EINVAL, "wrong flag");
	check(ask(call_from_nowhere, BYTES, ALL, USER) == 24 && answer->status == EHBPF_UNREADABLE_STACK &&
	      answer->frames[1] == whole.frames[1] && !answer->frames[3], "cut stack");
	check(ask(call, USDT_ARGUMENT, 0, 0) == -ESRCH && !answer->frames[0], "no USDT spec");
}

static void ids(void)
{
	int stacks = bpf_map__fd(bpf->maps.stacks), one_stack = bpf_map__fd(bpf->maps.one_stack);
	__u64 frames[WORDS];
	int id[2], zero = 0;

	for (volatile int i = 0; i < 2; i++)
		id[i] = ask(call, ID, 0, USER | (i ? BPF_F_FAST_STACK_CMP : 0));
	check(id[0] >= 0 && id[0] == id[1] && answer->status == EHBPF_WHOLE &&
	      !bpf_map_lookup_elem(stacks, id, frames) && is_true(frames, 3), "stack id");
	check(ask(call, ID, 0, USER | 200) == -EFAULT, "id of no frames");
	check(ask(call, ID, 0, USER | BPF_F_USER_BUILD_ID) == -EINVAL, "id with a wrong flag");

	check(ask(call, ID_IN_FULL_MAP, 0, USER) == 0, "first id");
	check(ask(call, ID_IN_FULL_MAP, 0, USER | 1) == -EEXIST &&
	      !bpf_map_lookup_elem(one_stack, &zero, frames) && frames[0] == (__u64)probed, "collision");
	check(ask(call, ID_IN_FULL_MAP, 0, USER | BPF_F_REUSE_STACKID | 1) == 0 &&
	      !bpf_map_lookup_elem(one_stack, &zero, frames) && is_true(frames, 2), "reuse");
}

static void user_programs(void)
{
	wait_until_ready();
	struct bpf_link *link = uprobe(bpf->progs.on_uprobe, "probed", false, 0);
	buffers();
	ids();
	bpf_link__destroy(link);

	link = uprobe(bpf->progs.on_uprobe, "probed", true, 0);
	ask(call, KERNEL_HELPER, ALL, USER);
	__u64 pc = answer->frames[0];
	ask(call, BYTES, ALL, USER);
	check(is_whole(2) && answer->frames[0] == pc, "uretprobe");
	bpf_link__destroy(link);

	link = clock_event(bpf->progs.on_clock, 10000000);
	ask(spin, BYTES, ALL, USER);
	check(is_whole(2), "perf event");
	bpf_link__destroy(link);
}

static void kernel_program(struct bpf_link *link, const char *name)
{
	ask(enter_kernel, KERNEL_HELPER, ALL, USER);
	__u64 pc = answer->frames[0], frames[WORDS];
	ask(enter_kernel, BYTES, ALL, USER);
	check(is_whole(3) && answer->frames[0] == pc, name);

	/* The innermost frames may be the program's own, at one call of the helper or another. */
	long bytes = ask(enter_kernel, KERNEL_HELPER, ALL, 0);
	__u64 last = bytes > 0 ? answer->frames[bytes / 8 - 1] : 0;
	check(last && ask(enter_kernel, BYTES, ALL, 0) == bytes && answer->frames[bytes / 8 - 1] == last &&
	      answer->status == EHBPF_WHOLE, "the kernel's stack");
	int id = ask(enter_kernel, ID, 0, 0);
	check(last && !bpf_map_lookup_elem(bpf_map__fd(bpf->maps.stacks), &id, frames) &&
	      frames[bytes / 8 - 1] == last && !frames[bytes / 8], "the id of the kernel's stack");
	bpf_link__destroy(link);
}

static void kernel_programs(void)
{
	wait_until_ready();
	bpf->bss->own_tid = gettid();
	kernel_program(must(bpf_program__attach_ksyscall(bpf->progs.on_kprobe, "getppid", NULL)), "kprobe");
	/* On Linux 6.1 the helper itself gives no kernel stack at one system call's own tracepoint. */
	kernel_program(must(bpf_program__attach_tracepoint(bpf->progs.on_tracepoint, "raw_syscalls", "sys_enter")),
		       "tracepoint");
}

#define HITS 2000

/* Each thread has its own function, since a uprobe fires in the whole process. */
FUNCTION __u64 contended0(void) { return 0; }
FUNCTION __u64 contended1(void) { return 1; }
FUNCTION __u64 contended2(void) { return 2; }
static __u64 (*const contended[CONTENDERS])(void) = { contended0, contended1, contended2 };

/* Called in place of `contended`, it gives the return address that the probe will see. */
FUNCTION static __u64 locate(void) { return (__u64)__builtin_return_address(0); }

FUNCTION static void contend(int index, int depth)
{
	if (depth) {
		contend(index, depth - 1);
		return;
	}
	struct truth own = { .count = 1, .frames = { (__u64)contended[index] } };
	_Unwind_Backtrace(note, &own);
	for (volatile int i = 0; i <= HITS; i++) {
		__u64 (*volatile callee)(void) = i ? contended[index] : locate;
		__u64 address = callee();
		own.frames[1] = i ? own.frames[1] : address;
		for (int word = 0; !i && word < STACK_WORDS; word++)
			bpf->bss->contenders[index].hash = bpf->bss->contenders[index].hash * 31 + own.frames[word];
	}
}

static pthread_barrier_t start;

static void *contender(void *index)
{
	char name[] = "contended0";

	name[sizeof(name) - 2] += (long)index;
	struct bpf_link *probe = uprobe(bpf->progs.on_contended, name, false, (long)index);
	struct bpf_link *clock = clock_event(bpf->progs.on_interruption, 3000000);

	pthread_barrier_wait(&start);
	contend((long)index, 4 * (long)index);
	bpf_link__destroy(clock);
	pthread_barrier_wait(&start);
	bpf_link__destroy(probe);
	return NULL;
}

/* Threads with different stacks hit a probe, and are sampled and preempted inside its program. */
static void contention(void)
{
	pthread_t threads[CONTENDERS];

	wait_until_ready();
	pthread_barrier_init(&start, NULL, CONTENDERS);
	for (long i = 0; i < CONTENDERS; i++)
		pthread_create(&threads[i], NULL, contender, (void *)i);
	for (int i = 0; i < CONTENDERS; i++) {
		pthread_join(threads[i], NULL);
		struct contender *own = &bpf->bss->contenders[i];
		printf("%llu right, %llu wrong\n", own->right, own->wrong);
		check(own->right == HITS && !own->wrong, "contention");
	}
	printf("%llu samples\n", bpf->bss->samples);
}

static void expect_error(long error, const char *what)
{
	struct bpf_link *link = uprobe(bpf->progs.on_uprobe, "probed", false, 0);

	check(ask(call, BYTES, ALL, USER) == -error && !answer->frames[0] && answer->status == EHBPF_FAILED &&
	      ask(call, ID, 0, USER) == -error, what);
	bpf_link__destroy(link);
}

static void other_version(void)
{
	int state = bpf_map__fd(bpf->maps.ehbpf_state), zero = 0;
	__u64 words[8] = {};

	bpf_map_lookup_elem(state, &zero, words);
	words[0]++;
	bpf_map_update_elem(state, &zero, words, BPF_ANY);
	expect_error(EHBPF_EVERSION, "other version");
	words[0]--;
	bpf_map_update_elem(state, &zero, words, BPF_ANY);
}

/* Our parent is the `ehbpf attach` that the test started for this. */
static void killed(void)
{
	pid_t filler = getppid();

	kill(filler, SIGKILL);
	while (getppid() == filler)
		usleep(1000);
	expect_error(EHBPF_ENOTATTACHED, "killed");
}

int main(int argc, char **argv)
{
	LIBBPF_OPTS(bpf_object_open_opts, options, .pin_root_path = argv[1]);
	if (argc == 4 && !strcmp(argv[2], "load")) {
		struct bpf_object *object = bpf_object__open_file(argv[3], &options);
		return !object || bpf_object__load(object);
	}
	bpf = conventions__open_opts(&options);
	if (!bpf)
		return 1;
	/* An emulated verifier is slow, and a run that doesn't begin with `user` needs one program. */
	struct bpf_program *program;
	bpf_object__for_each_program(program, bpf->obj)
		bpf_program__set_autoload(program, !strcmp(argv[2], "user") || program == bpf->progs.on_uprobe);
	if (conventions__load(bpf))
		return 1;
	answer = &bpf->bss->answer;

	bpf_object__for_each_program(program, bpf->obj) {
		struct bpf_prog_info info = {};
		__u32 size = sizeof(info);
		if (!bpf_obj_get_info_by_fd(bpf_program__fd(program), &info, &size))
			printf("verified: %u %s\n", info.verified_insns, info.name);
	}
	for (char **part = argv + 2; part < argv + argc; part++) {
		if (!strcmp(*part, "user"))
			user_programs();
		else if (!strcmp(*part, "kernel"))
			kernel_programs();
		else if (!strcmp(*part, "contention"))
			contention();
		else if (!strcmp(*part, "late"))
			late();
		else if (!strcmp(*part, "preloaded") || !strcmp(*part, "not-preloaded"))
			unattended(**part == 'p');
		else if (!strcmp(*part, "version"))
			other_version();
		else if (!strcmp(*part, "killed"))
			killed();
		else if (!strcmp(*part, "sizes"))
			expect_error(EHBPF_ESIZES, "other sizes");
		else
			expect_error(EHBPF_ENOTATTACHED, "nobody attached");
	}
	return failures != 0;
}
