// The entry points of CUDA's driver and runtime. Each counts its work, and in the mode "numbers" also has it done.
// Entry points that are not here or in libraries.cpp return success: launch.py generates them.
#include <dlfcn.h>

#include <fstream>

#include "card.h"

using namespace soft;

API soft_gpu_reset_peak();

namespace {

thread_local struct { dim3 grid, block; size_t shared; cudaStream_t stream; } configuration;

int attribute(int number) {  // the runtime and the driver number them alike
  switch (number) {
    case cudaDevAttrComputeCapabilityMajor: return SM / 10;
    case cudaDevAttrComputeCapabilityMinor: return SM % 10;
    case cudaDevAttrMultiProcessorCount: return 76;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return SM == 75 ? 1024 : SM == 80 || SM == 90 ? 2048 : 1536;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return (SM == 75 ? 64 : SM == 80 ? 163 : SM == 90 || SM == 100 ? 227 : 99) << 10;
    case cudaDevAttrL2CacheSize: return 64 << 20;
    case cudaDevAttrClockRate: return 2500000;
    case cudaDevAttrMemoryClockRate: return 11200000;
    case cudaDevAttrGlobalMemoryBusWidth: return 256;
    case cudaDevAttrMemoryPoolsSupported: case cudaDevAttrUnifiedAddressing: return 1;
    default: return 0;
  }
}

void* entry_point(const std::string& name, bool is_per_thread = false) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* newer = dlsym(self, (name + (is_per_thread ? "_ptsz" : "_v2")).c_str());
  return newer ? newer : dlsym(self, name.c_str());
}

// An ordered allocation is one of cudaMallocAsync's, which belongs to its stream.
int allocate(void** address, size_t size, cudaStream_t id, bool is_ordered) {
  if (COMPUTES) return allocate_poisoned(address, size, id, is_ordered);
  LOCK;
  return charge(size) ? cudaErrorMemoryAllocation : reserve(card().device, address, size);
}

int deallocate(void* address, cudaStream_t id) {
  if (COMPUTES) return free_poisoned(address, id);
  LOCK;
  return charge(-double(release(card().device, address)));
}

int finish_work() { return COMPUTES ? finish_all() : 0; }

int launch(const void* function, const unsigned* grid, void** arguments, cudaStream_t id) {
  return count_launch(function, arguments, id) ?: COMPUTES ? run_kernel(function, grid, arguments, id) : 0;
}

}  // namespace

// The card

API cudaGetDeviceCount(int* count) { return counters(), give(count, 1); }
API cudaGetDevice(int* device) { return give(device, 0); }
API cudaDriverGetVersion(int* version) { return give(version, 13000); }
API cudaDeviceGetAttribute(int* value, int number, int) { return give(value, attribute(number)); }
API cudaDeviceGetStreamPriorityRange(int* least, int* most) { return give(least, 0), give(most, -5); }
API cudaDeviceGetPCIBusId(char* text, int size, int) { return snprintf(text, size, "0000:01:00.0"), 0; }
API cudaGetLastError() { int error = last_error; return last_error = 0, error; }
API cudaPeekAtLastError() { return last_error; }
API cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "NVIDIA Soft GPU sm_%d", SM), 0; }
API cuDeviceTotalMem_v2(size_t* size, int) { return give(size, SIZE); }
API cuCtxGetCurrent(void** context) { return give(context, &card()); }
API cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return give(flags, 0), give(is_active, 1); }
API cuCtxGetLimit(size_t* limit, int) { return give(limit, 1 << 30); }
API cuGetErrorString(int, const char** text) { return give(text, "an error of the soft GPU"); }
API cuGetExportTable() { return cudaErrorNotSupported; }  // private to NVIDIA; a static CUDA runtime asks for it
API cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  cuDeviceGetName(p->name, sizeof p->name, 0);
  p->major = SM / 10, p->minor = SM % 10, p->totalGlobalMem = SIZE, p->warpSize = 32, p->unifiedAddressing = 1;
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = 24;
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize), p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}
API cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* status) {
  return give(status, !(*function = entry_point(name)));
}
API cuGetProcAddress_v2(const char* name, void** function, int, uint64_t flags, int* status) {
  return give(status, !(*function = entry_point(name, flags == 2)));
}
API cuGetProcAddress(const char* name, void** function, int, uint64_t flags) {
  return cuGetProcAddress_v2(name, function, 0, flags, nullptr);
}
SAME(cuDeviceGetCount, cudaGetDeviceCount) SAME(cuDeviceGet, cudaGetDevice) SAME(cuCtxGetDevice, cudaGetDevice)
SAME(cuCtxGetDevice_v2, cudaGetDevice)
SAME(cuDriverGetVersion, cudaDriverGetVersion) SAME(cuDeviceGetAttribute, cudaDeviceGetAttribute)
SAME(cuDevicePrimaryCtxRetain, cuCtxGetCurrent) SAME(cuGetErrorName, cuGetErrorString)
SAME(cudaDeviceCanAccessPeer, cudaGetDevice) SAME(cudaDeviceGetDefaultMemPool, cuCtxGetCurrent)

// Memory

// The runtime allocates through the driver's entry points, which ComfyUI's dynamic VRAM hooks one by one.
HOOKABLE cuMemAlloc_v2(void** address, size_t size) { return allocate(address, size, nullptr, false); }
HOOKABLE cuMemAllocAsync(void** address, size_t size, cudaStream_t id) { return capture_error(id) ?: allocate(address, size, id, true); }
HOOKABLE cuMemAllocAsync_ptsz(void** address, size_t size, cudaStream_t id) { return capture_error(id) ?: allocate(address, size, id, true); }
HOOKABLE cuMemFree_v2(void* address) { return finish_work(), deallocate(address, nullptr), finish_work(); }
HOOKABLE cuMemFreeAsync(void* address, cudaStream_t id) { return capture_error(id) ?: deallocate(address, id); }
HOOKABLE cuMemFreeAsync_ptsz(void* address, cudaStream_t id) { return capture_error(id) ?: deallocate(address, id); }
API cudaMalloc(void** address, size_t size) { return fail(cuMemAlloc_v2(address, size)); }
API cudaMallocAsync(void** address, size_t size, cudaStream_t id) { return fail(cuMemAllocAsync(address, size, id)); }
API cudaFree(void* address) { return cuMemFree_v2(address); }
API cudaFreeAsync(void* address, cudaStream_t id) { return fail(cuMemFreeAsync(address, id)); }
API cuMemAddressReserve(void** address, size_t size) { LOCK; return reserve(card().device, address, size); }
API cuMemAddressFree(void* address) {
  if (COMPUTES) return retire_range(address), 0;
  LOCK;
  return release(card().device, address), 0;
}
API cuMemMap(void* address, size_t size) { return COMPUTES ? fill_with_poison(address, size), 0 : 0; }
SAME(cuMemUnmap, cuMemMap)  // this waits for nothing
API cuMemCreate(size_t* handle, size_t size) { LOCK; return *handle = size, charge(size); }
API cuMemRelease(size_t handle) { LOCK; return charge(-double(handle)); }
API cuMemGetAllocationGranularity(size_t* size) { return give(size, 2 << 20); }
API cudaHostAlloc(void** address, size_t size) { LOCK; return reserve(card().pinned, address, size); }
API cudaFreeHost(void* address) { finish_work(); LOCK; return release(card().pinned, address), 0; }
API cudaHostRegister(const char* address, size_t size) { LOCK; return card().pinned[address] = size, 0; }
API cudaHostUnregister(const char* address) { finish_work(); LOCK; return card().pinned.erase(address), 0; }
API cudaMemGetInfo(size_t* free, size_t* total) {
  return give(free, std::max(0.0, SIZE - counters().memory)), give(total, SIZE);
}
API cudaMemPoolGetAttribute(void*, int which, uint64_t* value) {
  bool is_peak = which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh;
  return give(value, is_peak ? counters().peak_memory : counters().memory);
}
API cudaMemPoolSetAttribute(void*, int which) { return which == cudaMemPoolAttrUsedMemHigh ? soft_gpu_reset_peak() : 0; }
API cudaDeviceGetGraphMemAttribute(int, int, uint64_t* value) { return give(value, 0); }
API cuDeviceGraphMemTrim() { LOCK; charge(-card().graph_memory); return give(&card().graph_memory, 0); }
API cudaPointerGetAttributes(cudaPointerAttributes* found, void* address) {
  LOCK;
  *found = {};
  found->devicePointer = found->hostPointer = address;
  return give(&found->type, holds(card().device, address) ? 2 : holds(card().pinned, address));
}
API cuPointerGetAttribute(void** value, int which, void* address) {
  LOCK;
  if (!holds(card().device, address) && !holds(card().pinned, address)) return cudaErrorInvalidValue;
  return which == 3 ? give(value, address) : give(reinterpret_cast<int*>(value), 0);  // 3 is the device pointer
}
API cuPointerGetAttributes(unsigned count, int* which, void*** values, void* address) {
  while (count--) cuPointerGetAttribute(values[count], which[count], address);
  return 0;
}
SAME(cudaDeviceGraphMemTrim, cuDeviceGraphMemTrim) SAME(cuMemGetInfo_v2, cudaMemGetInfo)
SAME(cuMemAllocHost_v2, cudaHostAlloc) SAME(cuMemFreeHost, cudaFreeHost)
SAME(cuMemHostRegister_v2, cudaHostRegister) SAME(cuMemHostUnregister, cudaHostUnregister)

// Streams and events

API cudaStreamCreate(void** stream) { return give(stream, new char); }
API cudaStreamGetPriority(void*, int* priority) { return give(priority, 0); }
API cudaStreamQuery(cudaStream_t id) { return COMPUTES ? finish_stream(id) : 0; }
API cudaStreamSynchronize(cudaStream_t id) {
  Stream stream = [&] { LOCK; return stream_of(id); }();
  if (stream.capture) return fail(spoil(stream.capture, __builtin_return_address(0)));
  return wait_until(stream.clock), cudaStreamQuery(id);
}
API cudaDeviceSynchronize() {
  if (own_capture) return fail(spoil(own_capture, __builtin_return_address(0)));
  return wait_until(counters().seconds), finish_work();
}
API cuCtxSynchronize() {  // the driver's errors are not the runtime's last error
  if (own_capture) return spoil(own_capture, __builtin_return_address(0));
  return wait_until(counters().seconds), finish_work();
}
API cudaEventCreate(Stream** event) { return give(event, new Stream); }
API cudaEventDestroy(Stream* event) {
  if (COMPUTES) forget_event(event);
  return delete event, 0;
}
API cudaEventRecord(Stream* event, cudaStream_t id) {
  if (COMPUTES) mark_event(event, id);
  LOCK;
  return give(event, stream_of(id));
}
API cudaEventQuery(Stream* event) { return COMPUTES ? reach_event(event), 0 : 0; }
API cudaEventSynchronize(Stream* event) { return cudaEventQuery(event), wait_until(event->clock); }
// The floor keeps autotuners from repeating a kernel many thousands of times.
API cudaEventElapsedTime(float* ms, Stream* from, Stream* to) { return give(ms, std::max(1.0, 1e3 * (to->clock - from->clock))); }
API cudaStreamWaitEvent(cudaStream_t id, Stream* event) {
  {
    LOCK;
    Stream& stream = stream_of(id);
    if (event->capture && event->capture->id) stream.capture = event->capture;
    stream.clock = std::max(stream.clock, event->clock);
  }
  return COMPUTES ? wait_for_event(id, event), 0 : 0;
}
API cudaLaunchHostFunc(cudaStream_t id, void (*function)(void*), void* data) {
  return COMPUTES ? enqueue(id, [=] { function(data); }) : function(data), 0;
}
SAME(cudaStreamCreateWithFlags, cudaStreamCreate) SAME(cudaStreamCreateWithPriority, cudaStreamCreate)
SAME(cudaEventCreateWithFlags, cudaEventCreate) SAME(cudaEventRecordWithFlags, cudaEventRecord)
SAME(cuEventCreate, cudaEventCreate) SAME(cuEventDestroy_v2, cudaEventDestroy) SAME(cuEventRecord, cudaEventRecord)
SAME(cuEventSynchronize, cudaEventSynchronize) SAME(cuCtxSynchronize_v2, cuCtxSynchronize)
SAME(cuStreamSynchronize, cudaStreamSynchronize) SAME(cuStreamWaitEvent, cudaStreamWaitEvent)

// Copies

API cudaMemcpyAsync(void* to, const void* from, size_t size, int, cudaStream_t id) {
  return count_copy(to, from, size, id) ?: COMPUTES ? copy(to, from, size, id) : 0;
}
API cudaMemcpy(void* to, const void* from, size_t size) {
  return cudaMemcpyAsync(to, from, size, 0, nullptr), cudaStreamSynchronize(nullptr);
}
API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, cudaStream_t id) { return cudaMemcpyAsync(to, from, size, 0, id); }
API cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t id) {
  if (COMPUTES && !is_rehearsing) enqueue(id, [=] { memset(to, value, size); });
  return submit(id, {KERNEL + size / MEMORY, {{"memset", 1}}, 1});
}

// Kernels

extern "C" void** __cudaRegisterFatBinary() { static void* module; return &module; }
API __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  LOCK;
  return card().kernel_names[function] = name, 0;
}
API __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configuration = {grid, block, shared, stream}, 0;
}
API __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  auto& c = configuration;
  return *grid = c.grid, *block = c.block, *shared = c.shared, *stream = c.stream, 0;
}
API __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }
API cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch(function, &grid.x, arguments, stream);
}
API cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch(function, &config->gridDim.x, arguments, config->stream);  // the driver's structure starts alike
}
API cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, int, int, int, int, cudaStream_t stream, void** arguments) {
  const unsigned grid[] = {x, y, z};
  return launch(function, grid, arguments, stream);
}
// A module is its text. That is empty, except for a Triton kernel in the mode "numbers", whose binary is its IR.
API cuModuleLoadData(const char** module, const char* image) {
  return give(module, strncmp(image, "module", 6) ? "" : strdup(image));
}
API cuModuleLoad(const char** module, const char* file) {
  std::string image;
  return std::getline(std::ifstream(file), image, '\0'), cuModuleLoadData(module, image.c_str());
}
API cuModuleGetFunction(const char** function, const char* module, const char* name) {
  *function = strdup(name);
  if (module && *module) note_triton_kernel(*function, module);
  return __cudaRegisterFunction(nullptr, *function, nullptr, *function);
}
API cuFuncGetAttribute(int* value, int which) { return give(value, which == 0 ? 1024 : which == 4 ? 32 : 0); }  // threads, registers
API cudaFuncGetAttributes(cudaFuncAttributes* found) {
  *found = {};
  found->ptxVersion = SM == 89 ? 86 : SM;  // torch has no code for sm_89, and its scans and sorts ask
  return found->maxThreadsPerBlock = 1024, found->numRegs = 32, found->binaryVersion = SM, 0;
}
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return give(blocks, 2); }
SAME(__cudaLaunchKernel, cudaLaunchKernel) SAME(cuLaunchKernelEx, cudaLaunchKernelExC)
SAME(cuModuleLoadDataEx, cuModuleLoadData)
SAME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxActiveBlocksPerMultiprocessor)

// Graphs. They are never freed, and an instantiated graph is the graph itself.

API cudaStreamBeginCapture(cudaStream_t id) {
  LOCK;
  if (uintptr_t(id) <= 1) return fail(cudaErrorStreamCaptureUnsupported);
  own_capture = new Graph{{}, long(++counters().captures), id, counters().memory};
  return give(&stream_of(id).capture, own_capture);
}
API cudaStreamEndCapture(cudaStream_t id, Graph** graph) {
  LOCK;
  if (!(*graph = stream_of(id).capture)) return fail(cudaErrorIllegalState);
  for (auto& [_, stream] : card().streams) if (stream.capture == *graph) stream.capture = nullptr;
  (*graph)->id = 0, own_capture = nullptr;
  if ((*graph)->is_spoilt) return *graph = nullptr, fail(cudaErrorStreamCaptureInvalidated);
  // What cudaMallocAsync lent and took back in the capture stays with the graphs until it is trimmed.
  double more = std::max(0.0, (*graph)->peak_memory - counters().memory - card().graph_memory);
  return card().graph_memory += more, counters().memory += more, 0;
}
API cudaStreamIsCapturing(cudaStream_t id, int* status) { LOCK; return give(status, stream_of(id).capture != nullptr); }
API cudaStreamGetCaptureInfo(cudaStream_t id, int* status, uint64_t* number, Graph** graph, void** nodes, void** edges, size_t* count) {
  LOCK;
  Graph* capture = stream_of(id).capture;
  give(number, capture ? capture->id : 0), give(graph, capture), give(nodes, nullptr), give(edges, nullptr), give(count, 0);
  return give(status, capture != nullptr);
}
API cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  return give(count, graph->work.kernels + graph->work.library_calls + graph->work.copies);
}
API cudaGraphInstantiateWithFlags(Graph** instance, Graph* graph) { return give(instance, graph); }
API cudaGraphLaunch(Graph* graph, cudaStream_t id) {
  if (COMPUTES) replay(graph, id);
  LOCK;
  return counters().graph_launches++, submit(id, graph->work);
}
