# Run with `make -f`, in the directory that is to hold the programs. EHBPF is the program under test.
HERE := $(dir $(MAKEFILE_LIST))
EXAMPLES := $(HERE)../../../../examples
# The headers are this machine's, whichever one CC builds for.
export BPF_CFLAGS := -O2 -g -Wall -Werror -idirafter /usr/include/$(shell cc -print-multiarch)
BPF := clang -target bpf $(BPF_CFLAGS) -I. -c
NATIVE := $(CC) -O2 -Wall -Wextra -Werror -fomit-frame-pointer -fno-optimize-sibling-calls -I.
vpath %.c $(HERE)
.PHONY: all examples

all: examples conventions librelay.so shop arguments.linked.o budget.linked.o over_budget.linked.o

examples: ehbpf.h
	$(MAKE) -f $(EXAMPLES)/libbpf/Makefile CFLAGS='-O2 -Wall -Wextra -Werror'
	$(MAKE) -f $(EXAMPLES)/aya/Makefile

ehbpf.h:
	$(EHBPF) embed $(EMBED_FLAGS) -o .

%.bpf.o: %.bpf.c ehbpf.h
	$(BPF) -DEXTRA_BYTES=0 -o $@ $<

over_budget.bpf.o: budget.bpf.c ehbpf.h
	$(BPF) -DEXTRA_BYTES=8 -o $@ $<

# The examples link in the other order.
%.linked.o: %.bpf.o
	bpftool gen object $@ ehbpf.bpf.o $<

conventions: conventions.c conventions.linked.o
	bpftool gen skeleton conventions.linked.o name conventions > conventions.skel.h
	$(NATIVE) -o $@ $< -lbpf -pthread -Wl,-rpath,$(CURDIR)

librelay.so: relay.c
	$(NATIVE) -shared -fPIC -o $@ $<

shop: shop.c
	$(NATIVE) -o $@ $<
