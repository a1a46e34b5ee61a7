/* What the examples are tried on. At SIGUSR1 it makes a known number of calls, and prints `done`. */
#define _SDT_HAS_SEMAPHORES 1
#include <signal.h>
#include <stdio.h>
#include <sys/sdt.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
#define SEMAPHORE __attribute__((section(".probes"))) volatile unsigned short

SEMAPHORE shop_sale_semaphore, shop_refund_semaphore, shop_lull_semaphore, shop_day_semaphore;

FUNCTION void wait_for_stock(int microseconds)
{
	if (microseconds)
		usleep(microseconds);
}

FUNCTION void sell(short price)
{
	if (shop_sale_semaphore)
		DTRACE_PROBE1(shop, sale, price);
	wait_for_stock(0);
}

FUNCTION void order(void)
{
	wait_for_stock(60000);
	if (shop_sale_semaphore)
		DTRACE_PROBE1(shop, sale, 1000);
}

FUNCTION void refund(short price)
{
	if (shop_refund_semaphore)
		DTRACE_PROBE1(shop, refund, price);
}

FUNCTION void serve(void)
{
	for (volatile int i = 0; i < 40; i++)
		sell(i);
	for (volatile int i = 0; i < 3; i++)
		order();
	refund(-7);
	DTRACE_PROBE(shop, lull);
	DTRACE_PROBE3(shop, day, 40, 3, -1);
}

int main(void)
{
	sigset_t go;
	int signal;

	sigemptyset(&go);
	sigaddset(&go, SIGUSR1);
	sigprocmask(SIG_BLOCK, &go, NULL);
	setlinebuf(stdout);
	puts("open");
	while (!sigwait(&go, &signal)) {
		serve();
		/* Each call site raises its semaphore by one. */
		printf("done, semaphores %d %d\n", shop_sale_semaphore > 0, shop_refund_semaphore > 0);
	}
}
