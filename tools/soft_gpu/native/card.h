// The card's state, which the driver's files share. See docs/soft-gpu.md.
#pragma once
#include <driver_types.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>

#include "tasks.h"

#define API extern "C" int
#define HOOKABLE extern "C" __attribute__((noipa)) int
#define SAME(name, as) API name() __attribute__((alias(#as)));
#define LOCK std::lock_guard<std::recursive_mutex> lock(card().mutex)

namespace soft {

// The cost model, in seconds, bytes a second and operations a second.
constexpr double HOST_LAUNCH = 5e-6, KERNEL = 3e-6, BUS = 24e9, MEMORY = 600e9, HALF_FLOPS = 100e12;
constexpr double LONGEST_SLEEP = 0.1;

inline long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
inline const int SM = setting("SOFT_GPU_SM", 89);
inline const size_t SIZE = size_t(setting("SOFT_GPU_MIB", 16 << 10)) << 20;
inline const bool COMPUTES = getenv("SOFT_GPU_MODE") && !strcmp(getenv("SOFT_GPU_MODE"), "numbers");
inline const bool RESULTS_DIFFER = setting("SOFT_GPU_DIFFER", 0);

// counters.py has the same fields in the same order.
struct Counters {
  double kernels, library_calls, copies, host_launches, graph_launches, captures, waits;
  double bytes_to_device, bytes_to_host, bytes_on_device, memory, peak_memory, seconds;
};

// What a launch or a graph gives the card to do.
struct Work {
  double seconds = 0;
  std::map<const char*, long> names;
  double kernels = 0, library_calls = 0, copies = 0, bytes[3] = {};
};
struct Graph { Work work; long id; cudaStream_t origin; double peak_memory; bool is_spoilt = false; };
struct Stream { double clock = 0; Graph* capture = nullptr; };  // an event is a copy of one
struct Handle { cudaStream_t stream = nullptr; };
struct Matrix { int type; double rows, columns, batch; };
using Ranges = std::map<const char*, size_t>;

struct Card {
  std::recursive_mutex mutex;
  std::unordered_map<const void*, const char*> kernel_names;
  std::map<cudaStream_t, Stream> streams;
  std::map<const char*, long> ran;
  Ranges device, pinned;
  double host_clock = 0, bus_clock = 0, graph_memory = 0;
  bool last_answer = false, has_reduced = false;
};

inline thread_local int last_error = 0;
inline thread_local Graph* own_capture = nullptr;

inline int fail(int error) { return error ? last_error = error : 0; }
template <class T, class V> int give(T* place, V value) { if (place) *place = T(value); return 0; }

// counting.cpp, for both modes

Card& card();
Counters& counters();
Stream& stream_of(cudaStream_t id);
int spoil(Graph* capture, void* caller);
int capture_error(cudaStream_t id);
bool holds(const Ranges& ranges, const void* address);
int reserve(Ranges& ranges, void** address, size_t size);
size_t release(Ranges& ranges, void* address);
int charge(double bytes);
int submit(cudaStream_t id, const Work& work);
int wait_until(double clock);
int count_launch(const void* function, void** arguments, cudaStream_t stream);
int count_copy(void* to, const void* from, size_t size, cudaStream_t id);

// computing.cpp, for the mode "numbers". Its lock comes before the card's, so call these without that one.

int allocate_poisoned(void** address, size_t size, cudaStream_t id, bool is_ordered);
int free_poisoned(void* address, cudaStream_t id);
void fill_with_poison(void* address, size_t size);
void retire_range(void* address);
int finish_stream(void* id);
int finish_all();
void mark_event(Stream* event, cudaStream_t id);
void forget_event(Stream* event);
void reach_event(Stream* event);
void wait_for_event(cudaStream_t id, Stream* event);
void replay(Graph* graph, cudaStream_t id);
int copy(void* to, const void* from, size_t size, cudaStream_t id);
void note_triton_kernel(const void* function, const char* text);
int run_kernel(const void* function, const unsigned* grid, void** arguments, cudaStream_t id);

}  // namespace soft
