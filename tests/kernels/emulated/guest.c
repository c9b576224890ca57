// Runs the kernels under qemu-user, on the memory of the test's own process.
//
// Pointers are the host's. The first touch of a page faults, and the page is asked for on stdout
// and mapped at the same address. After a run, each page that changed is sent back.
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "targets.h"

enum { PAGE = 4096 };
enum { READY, WANTED, CHANGED, DONE };

typedef struct Page {
    struct Page *next;
    char *address, original[PAGE];
} Page;

static Page *pages;

const Kernels portable_kernels;  // the host has its own, so they are not compiled again

// glibc's zeroes whole cache lines with DC ZVA, which qemu does not resume correctly after a fault.
void *__wrap_memset(void *target, int value, size_t size) {
    for (volatile char *at = target; size--;) *at++ = value;
    return target;
}

static void send(int64_t kind, int64_t value) {
    fwrite((int64_t[]){kind, value}, sizeof kind, 2, stdout);
    fflush(stdout);
}

static void receive(void *target, size_t size) {
    if (!fread(target, size, 1, stdin)) exit(0);
}

// Only the kernels' own loads and stores fault, so no lock of the C library is held.
static void fetch(int signal, siginfo_t *fault, void *context) {
    Page *page = malloc(sizeof *page);
    page->address = (char *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    page->next = pages, pages = page;
    send(WANTED, (int64_t)page->address);
    receive(page->original, PAGE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    assert(mmap(page->address, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == page->address);
    memcpy(page->address, page->original, PAGE);
}

static void return_pages(void) {
    for (Page *page; (page = pages); free(page)) {
        if (memcmp(page->address, page->original, PAGE)) {
            send(CHANGED, (int64_t)page->address);
            fwrite(page->original, PAGE, 1, stdout);
            fwrite(page->address, PAGE, 1, stdout);
        }
        munmap(page->address, PAGE);
        pages = page->next;
    }
}

int main(int count, char **words) {
    const Kernels *kernels = vergence_kernels(words[1]);
    send(READY, kernels ? kernels->lanes : 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch, .sa_flags = SA_SIGINFO}, NULL);
    for (Pool *pool = vergence_open(1);;) {
        int64_t program[2];
        receive(program, sizeof program);
        Status status = vergence_run(pool, kernels, (const Call *)program[0], program[1]);
        return_pages();
        send(DONE, status);
    }
}
