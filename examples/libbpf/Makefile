# Needs clang, bpftool and libbpf's headers. `make -f` builds in another directory.
EHBPF ?= ehbpf
CLANG ?= clang
BPFTOOL ?= bpftool
CFLAGS ?= -O2 -Wall -Wextra
BPF_CFLAGS ?= -O2 -g -Wall -idirafter /usr/include/$(shell $(CC) -print-multiarch)
vpath %.c $(dir $(MAKEFILE_LIST))
vpath slow_calls.h $(dir $(MAKEFILE_LIST))
.DELETE_ON_ERROR:

slow_calls: slow_calls.c slow_calls.h slow_calls.skel.h
	$(CC) $(CFLAGS) -I. -o $@ $< -lbpf

slow_calls.skel.h: linked.bpf.o
	$(BPFTOOL) gen skeleton $< name slow_calls > $@

linked.bpf.o: slow_calls.bpf.o ehbpf.bpf.o
	$(BPFTOOL) gen object $@ $^

slow_calls.bpf.o: slow_calls.bpf.c slow_calls.h ehbpf.h
	$(CLANG) -target bpf $(BPF_CFLAGS) -I. -c -o $@ $<

ehbpf.h ehbpf.bpf.o &:
	$(EHBPF) embed -o .
