// A dispatch library for LiteRT that runs each partition on Qualcomm's emulator, through libhexlift.
//
// Like Qualcomm's own, it sees only the bytes that LiteRT hands over, finds the graph by its name, and matches buffers
// with the graph's tensors by position. QNN_LIBRARIES names the folder of the emulator.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hexlift.h"

enum { OK = 0, FAILED = 3, HOST_MEMORY = 1, READ_AND_WRITE = 2, MOST_PORTS = 64 };

typedef void (*Function)(void);

// The functions that LiteRT lends to the library.
typedef struct {
    uint64_t header;
    int (*create_requirements)(int type_count, const int *types, size_t bytes, int stride_count, const void *strides,
                               void **requirements);
    Function unused[24];
    int (*packed_size)(void *buffer, size_t *bytes);
    Function offset;
    int (*lock)(void *buffer, void **address, int mode);
    int (*unlock)(void *buffer);
} Services;

typedef struct {
    int descriptor;
    const char *base;
    size_t offset, size;
} Bytecode;

typedef struct {
    HexliftArtifact *artifact;
    HexliftGraph *graph;
    void *inputs[MOST_PORTS], *outputs[MOST_PORTS];
} Call;

static const Services *litert;
static HexliftRuntime *runtime;

static int status_of(HexliftFinding *finding) {
    if (finding) fprintf(stderr, "dispatch: %s\n", finding->message);
    return finding ? FAILED : OK;
}

static int nothing(void) { return OK; }

static int initialize(const Services *services) {
    litert = services;
    return runtime ? OK : status_of(hexlift_runtime_open(getenv("QNN_LIBRARIES"), NULL, &runtime));
}

static int name(const char **text) {
    *text = "Qualcomm";
    return OK;
}

static int capabilities(int *flags) {
    *flags = 1;
    return OK;
}

static int create_device(const Services *, void *, void **device) {
    *device = runtime;
    return OK;
}

static int requirements(const HexliftTensor *tensor, void **result) {
    const int type = HOST_MEMORY;
    return tensor ? litert->create_requirements(1, &type, tensor->bytes, 0, NULL, result) : FAILED;
}

static int input_requirements(Call *call, int index, const void *, void **result) {
    return requirements(hexlift_graph_input(call->graph, index), result);
}

static int output_requirements(Call *call, int index, const void *, void **result) {
    return requirements(hexlift_graph_output(call->graph, index), result);
}

// A buffer's handle is its address.
static int register_buffer(void *, void *buffer, void **handle) {
    *handle = buffer;
    return OK;
}

static int create_call(const Services *, void *, int, const Bytecode *code, const char *graph, int inputs, int outputs,
                       Call **result) {
    char path[] = "context-XXXXXX";
    const char *paths[] = {path};
    FILE *file = fdopen(mkstemp(path), "w");
    if (!file || fwrite(code->base + code->offset, 1, code->size, file) != code->size || fclose(file)) return FAILED;
    Call *call = *result = calloc(1, sizeof(Call));
    if (status_of(hexlift_artifact_open(runtime, paths, 1, &call->artifact)) != OK) return FAILED;
    if (status_of(hexlift_graph_load(call->artifact, graph, &call->graph)) != OK) return FAILED;
    const bool fits = (size_t)inputs == hexlift_graph_input_count(call->graph) &&
                      (size_t)outputs == hexlift_graph_output_count(call->graph);
    return fits && inputs <= MOST_PORTS && outputs <= MOST_PORTS ? OK : FAILED;
}

static int attach_input(Call *call, int index, void *buffer) {
    call->inputs[index] = buffer;
    return OK;
}

static int attach_output(Call *call, int index, void *buffer) {
    call->outputs[index] = buffer;
    return OK;
}

static int copy(void *buffer, const HexliftTensor *tensor, bool is_input) {
    void *address;
    size_t bytes;
    if (litert->packed_size(buffer, &bytes) != OK || bytes != tensor->bytes) return FAILED;
    if (litert->lock(buffer, &address, READ_AND_WRITE) != OK) return FAILED;
    memcpy(is_input ? tensor->data : address, is_input ? address : tensor->data, bytes);
    return litert->unlock(buffer);
}

static int invoke(Call *call) {
    for (size_t index = 0; index < hexlift_graph_input_count(call->graph); index++)
        if (copy(call->inputs[index], hexlift_graph_input(call->graph, index), true) != OK) return FAILED;
    if (status_of(hexlift_graph_run(call->graph)) != OK) return FAILED;
    for (size_t index = 0; index < hexlift_graph_output_count(call->graph); index++)
        if (copy(call->outputs[index], hexlift_graph_output(call->graph, index), false) != OK) return FAILED;
    return OK;
}

// By their positions in LiteRT's table. Those for metrics and hooks are optional.
static const Function FUNCTIONS[32] = {
    [0] = (Function)initialize,
    [1] = (Function)name,  // of the vendor
    [2] = (Function)name,  // of the build
    [3] = (Function)capabilities,
    [4] = (Function)create_device,
    [5] = (Function)nothing,  // destroys it
    [6] = (Function)input_requirements,
    [7] = (Function)output_requirements,
    [8] = (Function)register_buffer,
    [9] = (Function)nothing,  // unregisters it
    [10] = (Function)create_call,
    [11] = (Function)nothing,  // destroys it
    [12] = (Function)nothing,  // schedules it
    [13] = (Function)attach_input,
    [14] = (Function)attach_output,
    [15] = (Function)nothing,  // detaches an input
    [16] = (Function)nothing,  // detaches an output
    [17] = (Function)invoke,
    [23] = (Function)nothing,  // checks the runtime's version
    [24] = (Function)nothing,  // sets a call's options
};

typedef struct {
    uint16_t size, abi_major, abi_minor, reserved;
    int version[3];
    const Function *functions;
    const void *optional[3];
} Api;

int LiteRtDispatchGetApi(Api *api) {
    *api = (Api){.size = sizeof(Api), .abi_major = 1, .version = {0, 1, 0}, .functions = FUNCTIONS};
    return OK;
}
