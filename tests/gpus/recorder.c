/* Stands in for a vendor's driver. It is compiled against the vendor's own header, so every prototype, structure and
   constant is the real one. Device memory is host memory, and launches are handed to the test. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/hip_deprecated.h>
#define API(name) hipError_t hip##name
#define TYPE(hip, cuda) hip
#else
#include <cuda.h>
#define API(name) CUresult cu##name
#define TYPE(hip, cuda) cuda
#endif
#define NEED(condition) if (!(condition)) return failed_line = __LINE__, 1
#define MAKE(handle) *(handle) = counted(1); return 0

typedef TYPE(hipStream_t, CUstream) Stream;
typedef TYPE(hipEvent_t, CUevent) Event;
typedef TYPE(hipGraph_t, CUgraph) Graph;
typedef TYPE(hipGraphExec_t, CUgraphExec) Executable;
typedef TYPE(hipModule_t, CUmodule) Module;
typedef TYPE(hipFunction_t, CUfunction) Function;
typedef TYPE(hipDeviceptr_t, CUdeviceptr) Address;

/* The GPU that the test pretends to have, and what it watches. */
char architecture[64] = "gfx942";
int capability, version = 70000000, multiprocessors, shared_limit, init_status, failed_line;
_Atomic int live;
void (*on_launch)(void *graph, const void *image, const unsigned *shape, int dependent, void **parameters);
void (*on_replay)(void *graph);

static _Thread_local int current;
static void *capturing;
static Stream captured;

static void *counted(size_t size) { live++; return memset(malloc(size), 0xFF, size); }
static int release(void *handle) { live--; free(handle); return 0; }

static int launch(Function function, const unsigned *shape, int dependent, Stream stream, void **parameters) {
    NEED(current && capturing && stream == captured);
    if (on_launch) on_launch(capturing, *(void **)function, shape, dependent, parameters);
    return 0;
}

API(Init)(unsigned flags) { NEED(!flags); return init_status; }
API(DeviceGet)(int *device, int ordinal) { *device = ordinal; return ordinal ? 101 : 0; }
API(MemGetInfo)(size_t *free, size_t *total) { NEED(current); *free = *total = 64 << 20; return 0; }
API(StreamDestroy)(Stream stream) { return release(stream); }
API(StreamSynchronize)(Stream stream) { NEED(stream && !(capturing && stream == captured)); return 0; }
API(EventRecord)(Event event, Stream stream) { NEED(event && stream); return 0; }
API(EventSynchronize)(Event event) { NEED(event); return 0; }
API(EventDestroy)(Event event) { return release(event); }
API(MemcpyHtoDAsync)(Address to, const void *from, size_t size, Stream stream) {
    NEED(current && stream);
    memcpy((void *)to, from, size);
    return 0;
}
API(MemcpyDtoHAsync)(void *to, Address from, size_t size, Stream stream) {
    NEED(current && stream);
    memcpy(to, (void *)from, size);
    return 0;
}
API(MemsetD8Async)(Address to, unsigned char value, size_t size, Stream stream) {
    NEED(current && stream);
    memset((void *)to, value, size);
    return 0;
}
API(ModuleLoadData)(Module *module, const void *image) {
    NEED(current);
    *module = memcpy(counted(sizeof image), &image, sizeof image);
    return 0;
}
API(ModuleGetFunction)(Function *function, Module module, const char *name) {
    NEED(*name);
    *function = (Function)module;
    return 0;
}
API(ModuleUnload)(Module module) { return release(module); }
API(StreamBeginCapture)(Stream stream, TYPE(hipStreamCaptureMode, CUstreamCaptureMode) mode) {
    NEED(!capturing && mode == TYPE(hipStreamCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED));
    captured = stream;
    MAKE(&capturing);
}
API(StreamEndCapture)(Stream stream, Graph *graph) {
    NEED(capturing && stream == captured);
    *graph = capturing;
    capturing = 0;
    return 0;
}
API(GraphInstantiateWithFlags)(Executable *executable, Graph graph, unsigned long long flags) {
    NEED(!flags);
    *executable = memcpy(counted(sizeof graph), &graph, sizeof graph);
    return 0;
}
API(GraphLaunch)(Executable executable, Stream stream) {
    NEED(stream);
    if (on_replay) on_replay(*(void **)executable);
    return 0;
}
API(GraphDestroy)(Graph graph) { return release(graph); }
API(GraphExecDestroy)(Executable executable) { return release(executable); }

#ifdef __HIP_PLATFORM_AMD__

const char *hipGetErrorString(hipError_t status) { return status == hipErrorInvalidDevice ? "invalid device" : "misuse"; }
API(RuntimeGetVersion)(int *result) { *result = version; return 0; }
API(SetDevice)(int device) { current = 1; return device; }
API(DeviceGetAttribute)(int *result, hipDeviceAttribute_t attribute, int device) {
    NEED(attribute == hipDeviceAttributeMultiprocessorCount);
    *result = multiprocessors;
    return 0;
}
#ifdef DTK /* It has only the older function and structure. */
#undef hipGetDeviceProperties
hipError_t hipGetDeviceProperties(hipDeviceProp_tR0000 *properties, int device) {
#else
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
#endif
    memset(properties, 0, sizeof *properties);
    strcat(strcpy(properties->gcnArchName, architecture), ":sramecc+:xnack-");
    return 0;
}
API(StreamCreateWithFlags)(Stream *stream, unsigned flags) { NEED(current && flags == hipStreamNonBlocking); MAKE(stream); }
API(EventCreateWithFlags)(Event *event, unsigned flags) { NEED(current && flags == hipEventDisableTiming); MAKE(event); }
API(Malloc)(void **address, size_t size) { NEED(current); *address = counted(size); return 0; }
API(Free)(void *address) { return release(address); }
API(HostMalloc)(void **address, size_t size, unsigned flags) {
    NEED(flags == (hipHostMallocMapped | hipHostMallocCoherent));
    return hipMalloc(address, size);
}
API(HostFree)(void *address) { return release(address); }
API(MemcpyAsync)(void *to, const void *from, size_t size, hipMemcpyKind kind, Stream stream) {
    NEED(kind == hipMemcpyDefault);
    return hipMemcpyHtoDAsync(to, from, size, stream);
}
API(ModuleLaunchKernel)(Function function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned height,
                        unsigned depth, unsigned shared, Stream stream, void **parameters, void **extra) {
    NEED(height == 1 && depth == 1 && !extra);
    return launch(function, (unsigned[]){x, y, z, threads, shared}, 0, stream, parameters);
}

#else

API(GetErrorString)(CUresult status, const char **text) {
    *text = status == CUDA_ERROR_INVALID_DEVICE ? "invalid device" : "misuse";
    return 0;
}
API(DriverGetVersion)(int *result) { *result = version; return 0; }
API(DeviceGetAttribute)(int *result, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *result = capability / 10; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *result = capability % 10; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *result = multiprocessors; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *result = shared_limit; return 0;
    default: NEED(0);
    }
    return 0;
}
API(DevicePrimaryCtxRetain)(CUcontext *context, CUdevice device) { live++; *context = (CUcontext)&live; return 0; }
API(DevicePrimaryCtxRelease)(CUdevice device) { return release(0); }
API(CtxSetCurrent)(CUcontext context) { current = context == (CUcontext)&live; return 0; }
API(StreamCreate)(Stream *stream, unsigned flags) { NEED(current && flags == CU_STREAM_NON_BLOCKING); MAKE(stream); }
API(EventCreate)(Event *event, unsigned flags) { NEED(current && flags == CU_EVENT_DISABLE_TIMING); MAKE(event); }
API(MemAlloc)(Address *address, size_t size) { NEED(current); *address = (Address)counted(size); return 0; }
API(MemFree)(Address address) { return release((void *)address); }
API(MemHostAlloc)(void **address, size_t size, unsigned flags) {
    NEED(flags == CU_MEMHOSTALLOC_DEVICEMAP);
    return cuMemAlloc((Address *)address, size);
}
API(MemFreeHost)(void *address) { return release(address); }
API(MemAddressReserve)(Address *address, size_t size, size_t alignment, Address wanted, unsigned long long flags) {
    live++;
    *address = (Address)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return 0;
}
API(MemAddressFree)(Address address, size_t size) { return munmap((void *)address, size) || release(0); }
API(MemCreate)(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags) {
    NEED(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED && kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    MAKE((void **)handle);
}
API(MemRelease)(CUmemGenericAllocationHandle handle) { return release((void *)handle); }
API(MemMap)(Address address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    live++;
    return 0;
}
API(MemUnmap)(Address address, size_t size) { return release(0); }
API(MemSetAccess)(Address address, size_t size, const CUmemAccessDesc *access, size_t count) {
    NEED(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return mprotect((void *)address, size, PROT_READ | PROT_WRITE);
}
API(MemcpyAsync)(Address to, Address from, size_t size, Stream stream) {
    return cuMemcpyHtoDAsync(to, (void *)from, size, stream);
}
API(FuncSetAttribute)(Function function, CUfunction_attribute attribute, int value) {
    NEED(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= shared_limit);
    return 0;
}
API(TensorMapEncodeTiled)(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *address,
                          const cuuint64_t *sides, const cuuint64_t *strides, const cuuint32_t *box,
                          const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                          CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    NEED(capability >= 90 && rank == 2 && dtype == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 && !interleave && !fill);
    memcpy(map, (uint64_t[]){(uint64_t)address, sides[1], sides[0], strides[0] / 2}, 32);
    return 0;
}
API(LaunchKernelEx)(const CUlaunchConfig *c, Function function, void **parameters, void **extra) {
    NEED(c->blockDimY == 1 && c->blockDimZ == 1 && !extra);
    NEED(!c->numAttrs || (capability >= 90 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));
    unsigned shape[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->sharedMemBytes};
    return launch(function, shape, c->numAttrs, c->hStream, parameters);
}

#endif
