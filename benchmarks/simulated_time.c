// Built as libQnnHtp.so, it stands between a program and Qualcomm's backend, which REAL_BACKEND names. It passes every
// call on, and prints what the compiler simulated for each graph: Google's plugin asks for that and never reads it.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { FINALIZE = 19, EVENTS = 30, SUB_EVENTS = 31, EVENT = 32 };
enum { UNCOSTED_OPS = 2017, SIMULATED_MICROSECONDS = 2019 };

typedef uint64_t (*Function)();

typedef struct {
    uint64_t header[5];
    Function table[96];
} Provider;

typedef struct {
    uint32_t kind, unit;
    uint64_t value;
    const char *name;
} Event;

static const Provider *real;

static void print_events(int list, uint64_t parent) {
    const uint64_t *ids = NULL;
    uint32_t count = 0;
    real->table[list](parent, &ids, &count);
    for (uint32_t index = 0; index < count; index++) {
        Event event = {0};
        real->table[EVENT](ids[index], &event);
        if (event.kind == SIMULATED_MICROSECONDS) printf("\nsimulated_us=%lu\n", event.value);
        if (event.kind == UNCOSTED_OPS) printf("\nuncosted_ops=%lu\n", event.value);
        print_events(SUB_EVENTS, ids[index]);
    }
}

static uint64_t finalize(void *graph, void *profile, void *signal) {
    const uint64_t status = real->table[FINALIZE](graph, profile, signal);
    printf("\nfinalized\n");
    if (profile) print_events(EVENTS, (uint64_t)profile);
    fflush(stdout);
    return status;
}

uint64_t QnnInterface_getProviders(const Provider ***providers, uint32_t *count) {
    static Provider own;
    static const Provider *list = &own;
    const Function get = (Function)dlsym(dlopen(getenv("REAL_BACKEND"), RTLD_NOW), "QnnInterface_getProviders");
    const uint64_t status = get(providers, count);
    real = (*providers)[0];
    own = *real;
    own.table[FINALIZE] = finalize;
    *providers = &list;
    *count = 1;
    return status;
}
