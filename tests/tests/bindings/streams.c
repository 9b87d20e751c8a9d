// GPU work follows the caller's stream, on the stand-in for CUDA. Included by calls.c.

#include <dlfcn.h>

#define CUDA(name, ...) HOLDS(((int (*)())dlsym(cuda, #name))(__VA_ARGS__) == 0)

static void is_held(corelane_lane *lane) {
    size_t count;
    OK(corelane_wait(lane, 50000000, &(corelane_completion){0}, 1, &count));
    HOLDS(count == 0);
}

static void streams(void) {
    const size_t len = 4096;
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context, *device, *side;
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxPushCurrent_v2, context);
    CUDA(cuMemAlloc_v2, &device, len);
    CUDA(cuStreamCreate, &side, 1);

    pair(CORELANE_THREAD_SINGLE);
    corelane_peer *to_a;
    corelane_region *gpu, *host;
    corelane_key gpu_key, host_key;
    OK(corelane_peer_at(at_b, "a", &to_a));
    OK(corelane_alloc(b, len, NULL, &host));
    OK(corelane_region_key(host, &host_key));
    const char *bytes = corelane_region_data(host);
    corelane_piece all = {.len = len};
    corelane_op push = *OP(.kind = CORELANE_OP_WRITE, .peer = to_b, .key = &host_key, .pieces = &all, .count = 1);
    corelane_op pull = *OP(.kind = CORELANE_OP_READ, .peer = to_a, .region = host, .key = &gpu_key, .pieces = &all, .count = 1);

    void *each[] = {NULL, side};
    for (int index = 0, byte = 1; index < 2; index++, byte += 2) {
        void *stream = each[index];
        corelane_region_options options = {.size = sizeof options, .stream = stream};
        CUDA(standInStall, stream);
        CUDA(cuMemsetD8Async, device, byte, len, stream);
        OK(corelane_register(a, device, len, &options, &gpu));
        OK(corelane_region_key(gpu, &gpu_key));
        OK(corelane_post(at_b, &pull, NULL));
        is_held(at_b);
        CUDA(standInResume, stream);
        HOLDS(next(at_b).status == CORELANE_OK && bytes[len - 1] == byte);

        CUDA(standInStall, stream);
        CUDA(cuMemsetD8Async, device, byte + 1, len, stream);
        push.region = gpu, push.stream = NULL, push.flags = CORELANE_NO_STREAM;
        OK(corelane_run(at_a, &push, NULL));
        HOLDS(bytes[len - 1] == byte);
        push.stream = stream, push.flags = 0;
        OK(corelane_post(at_a, &push, NULL));
        is_held(at_a);
        CUDA(standInResume, stream);
        HOLDS(next(at_a).status == CORELANE_OK && bytes[len - 1] == byte + 1);
        OK(corelane_region_free(gpu));
    }
    FAILS(corelane_post(at_a, OP(.kind = CORELANE_OP_RECV, .stream = side, .flags = CORELANE_NO_STREAM), NULL),
          INVALID_INPUT, "stream");
}
