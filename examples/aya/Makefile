# Builds the BPF object. Needs clang, bpftool and libbpf's headers. `make -f` builds in another directory.
EHBPF ?= ehbpf
CLANG ?= clang
BPFTOOL ?= bpftool
BPF_CFLAGS ?= -O2 -g -Wall -idirafter /usr/include/$(shell $(CC) -print-multiarch)
vpath %.c $(dir $(MAKEFILE_LIST))
.DELETE_ON_ERROR:

usdt_stacks.linked.o: usdt_stacks.bpf.o ehbpf.bpf.o
	$(BPFTOOL) gen object $@ $^

usdt_stacks.bpf.o: usdt_stacks.bpf.c ehbpf.h
	$(CLANG) -target bpf $(BPF_CFLAGS) -I. -c -o $@ $<

ehbpf.h ehbpf.bpf.o &:
	$(EHBPF) embed -o .
