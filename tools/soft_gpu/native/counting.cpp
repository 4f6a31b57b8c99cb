// Counts the card's work and memory, and keeps its modelled clock.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

API cudaStreamSynchronize(cudaStream_t id);

namespace soft {

Card& card() { static Card* one = new Card; return *one; }  // never destroyed, since torch calls in at exit

// In a memory file, so that another process can read them.
Counters& counters() {
  static void* page = [] {
    int file = memfd_create("soft-gpu-counters", MFD_CLOEXEC);
    if (ftruncate(file, sizeof(Counters))) abort();
    return mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }();
  return *static_cast<Counters*>(page);
}

Stream& stream_of(cudaStream_t id) { return card().streams[uintptr_t(id) <= 2 ? nullptr : id]; }

// As on a real card, waiting within a capture spoils it, and whatever is then sent to its stream fails.
int spoil(Graph* capture, void* caller) {
  Dl_info place{};
  fprintf(stderr, "soft GPU: %s waited for the card during a capture\n", dladdr(caller, &place) ? place.dli_fname : "something");
  return capture->is_spoilt = true, cudaErrorStreamCaptureUnsupported;
}
int capture_error(cudaStream_t id) {
  LOCK;
  Graph* capture = stream_of(id).capture;
  return capture && capture->is_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}

bool holds(const Ranges& ranges, const void* address) {
  auto after = ranges.upper_bound(static_cast<const char*>(address));
  return after != ranges.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

int reserve(Ranges& ranges, void** address, size_t size) {
  size = std::max<size_t>(size, 1);
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  ranges[static_cast<char*>(*address)] = size;
  return 0;
}

size_t release(Ranges& ranges, void* address) {
  auto range = ranges.extract(static_cast<char*>(address));
  if (range) munmap(address, range.mapped());
  return range ? range.mapped() : 0;
}

// A capture draws first on what earlier graphs hold.
int charge(double bytes) {
  double after = counters().memory + bytes, shared = own_capture ? card().graph_memory : 0;
  if (bytes > 0 && after - shared > SIZE) return cudaErrorMemoryAllocation;
  if (own_capture) own_capture->peak_memory = std::max(own_capture->peak_memory, after);
  counters().memory = after;
  counters().peak_memory = std::max(counters().peak_memory, after - shared);
  return 0;
}

int submit(cudaStream_t id, const Work& work) {
  LOCK;
  Stream& stream = stream_of(id);
  if (int error = capture_error(id)) return fail(error);
  if (stream.capture) {
    Work& all = stream.capture->work;
    all.seconds += work.seconds, all.kernels += work.kernels, all.library_calls += work.library_calls;
    all.copies += work.copies;
    for (int way = 0; way < 3; way++) all.bytes[way] += work.bytes[way];
    for (auto [name, count] : work.names) all.names[name] += count;
    return 0;
  }
  Counters& all = counters();
  all.host_launches++, all.kernels += work.kernels, all.library_calls += work.library_calls, all.copies += work.copies;
  all.bytes_to_device += work.bytes[0], all.bytes_to_host += work.bytes[1], all.bytes_on_device += work.bytes[2];
  for (auto [name, count] : work.names) card().ran[name] += count;
  bool uses_bus = work.bytes[0] > 0;  // uploads take turns, whatever their streams
  stream.clock = std::max({stream.clock, card().host_clock += HOST_LAUNCH, uses_bus * card().bus_clock}) + work.seconds;
  if (uses_bus) card().bus_clock = stream.clock;
  all.seconds = std::max({all.seconds, stream.clock, card().host_clock});
  return 0;
}

// Really sleeps, so that a program's own timers see long work as long, but not for a whole step of a large model.
int wait_until(double clock) {
  double backlog;
  {
    LOCK;
    backlog = std::max(0.0, clock - card().host_clock);
    card().host_clock += backlog, counters().waits++;
  }
  return usleep(std::min(backlog, LONGEST_SLEEP) * 1e6), 0;
}

// Would this kernel's result be true, if every tensor were zero?
bool is_true_of_zeros(const char* name, void** arguments) {
  bool is_equality = strstr(name, "CompareEqFunctor");
  if (!is_equality && !strstr(name, "CompareFunctor") && !strstr(name, "compare_scalar_kernel"))
    return strstr(name, "and_kernel");                    // all()
  if (!strstr(name, "vectorized_elementwise") && !strstr(name, "unrolled_elementwise")) return false;
  int operation = *static_cast<int*>(arguments[1]);       // torch's order is == !=, and >= > <= <
  return operation % 2 == 0;
}

int count_launch(const void* function, void** arguments, cudaStream_t stream) {
  LOCK;
  auto found = card().kernel_names.find(function);
  const char* name = found == card().kernel_names.end() ? "unnamed" : found->second;
  card().last_answer = is_true_of_zeros(name, arguments), card().has_reduced = strstr(name, "reduce_kernel");
  return submit(stream, {KERNEL, {{name, 1}}, 1});
}

// Without numbers, what is read back is what a card full of zeros would give.
int count_copy(void* to, const void* from, size_t size, cudaStream_t id) {
  bool is_blocking;
  {
    LOCK;
    bool to_device = holds(card().device, to), from_device = holds(card().device, from);
    int way = !to_device ? 1 : from_device ? 2 : 0;
    is_blocking = way != 2 && !holds(card().pinned, to_device ? from : to);
    Work work{KERNEL + (way == 2 ? 2 * size / MEMORY : (1 + is_blocking) * size / BUS), {}, 0, 0, 1};
    work.bytes[way] = size;
    if (int error = submit(id, work)) return error;
    if (stream_of(id).capture) return 0;
    if (!COMPUTES && !to_device) {
      if (!from_device) memmove(to, from, size);
      else if (RESULTS_DIFFER && size == 4 && card().has_reduced) *static_cast<float*>(to) = 1;
      else memset(to, size == 1 && card().last_answer, size);
    }
  }
  return is_blocking && size > 65536 ? cudaStreamSynchronize(id) : 0;
}

}  // namespace soft

using namespace soft;

// For counters.py and kitchen_extension.py

API soft_gpu_reset_peak() { LOCK; return give(&counters().peak_memory, counters().memory); }
API soft_gpu_launch(const char* lasting_name, cudaStream_t id, double int8_products) {
  return submit(id, {KERNEL + int8_products / HALF_FLOPS, {{lasting_name, 1}}, 1});  // at the rate of `multiply`
}
extern "C" const char* soft_gpu_names() {
  LOCK;
  static std::string text;
  text.clear();
  for (auto [name, count] : card().ran) text += std::to_string(count) + " " + name + "\n";
  return text.c_str();
}
