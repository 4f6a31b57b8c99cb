// Gives the card's streams, graphs and memory their meaning, in the mode "numbers".
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "card.h"

// This library is also loaded into programs that are not Python.
extern "C" __attribute__((weak)) int PyGILState_Check(), Py_IsInitialized();
extern "C" __attribute__((weak)) void *PyEval_SaveThread(), PyEval_RestoreThread(void*);

thread_local bool soft::is_rehearsing = false;
std::function<void(const char*, const unsigned*, void**, void*)> soft::launch_triton;

using namespace soft;

namespace {

constexpr size_t PAGE = 4096, TILE = 1 << 20;
constexpr int POISON = 0xff;  // NaN in every floating-point type

struct Queue { std::deque<Task> tasks; long taken = 0; };
struct Mark { Queue* queue = nullptr; long count = 0; };  // a stream's first `count` tasks
using Pool = std::multimap<size_t, void*>;

struct State {
  std::recursive_mutex mutex;
  std::map<Stream*, Queue> queues;
  std::map<Stream*, Mark> events;
  std::map<Graph*, std::vector<Task>> graphs;
  std::map<void*, Pool> pools;  // free blocks: by the stream or the capture that may take them, or under null for all
  std::set<void*> lent_to_graphs;
  Ranges mapped;
  std::map<const void*, const char*> triton_kernels;
  std::string late = getenv("SOFT_GPU_LATE") ?: "", faults;
};
State& state() { static State* one = new State; return *one; }

// Tasks may run Python under this lock, so nobody may wait for it with Python's own.
struct Turn {
  Turn() {
    if (state().mutex.try_lock()) return;
    void* python = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    state().mutex.lock();
    if (python) PyEval_RestoreThread(python);
  }
  ~Turn() { state().mutex.unlock(); }
};

Stream* find_stream(void* id) { LOCK; return &stream_of(cudaStream_t(id)); }

Mark end_of(Stream* stream) {
  Queue& queue = state().queues[stream];
  return {&queue, queue.taken + long(queue.tasks.size())};
}

void reach(Mark mark) {
  Turn turn;
  while (mark.queue && mark.queue->taken < mark.count) {
    Task task = std::move(mark.queue->tasks.front());
    mark.queue->tasks.pop_front(), mark.queue->taken++;
    task();
  }
}

size_t block_size(size_t size) {
  size_t step = PAGE;
  while (step * 8 < size) step *= 2;
  return (size / step + 1) * step;  // so some poison always follows
}

void* owner_of(void* id) { Stream* stream = find_stream(id); return stream->capture ?: static_cast<void*>(stream); }

}  // namespace

namespace soft {

// Streams, events and graphs

void enqueue(void* id, Task task) {
  Turn turn;
  Stream* stream = find_stream(id);
  if (stream->capture) return state().graphs[stream->capture].push_back(std::move(task));
  state().queues[stream].tasks.push_back(std::move(task));
  if (state().late != (stream == find_stream(nullptr) ? "main" : "side")) reach(end_of(stream));
}

void fault(const std::string& text) {
  Turn turn;
  if (state().faults.find(text) == std::string::npos) fprintf(stderr, "soft GPU: %s\n", text.c_str());
  state().faults += text + '\f';
}

int finish_stream(void* id) { Turn turn; return reach(end_of(find_stream(id))), 0; }

int finish_all() {
  Turn turn;
  for (auto& [stream, _] : state().queues) reach(end_of(stream));
  for (auto& [stream, _] : state().queues) state().pools[nullptr].merge(state().pools[stream]);
  return 0;
}

void mark_event(Stream* event, cudaStream_t id) { Turn turn; state().events[event] = end_of(find_stream(id)); }
void forget_event(Stream* event) { Turn turn; state().events.erase(event); }
void reach_event(Stream* event) { Turn turn; reach(state().events[event]); }

void wait_for_event(cudaStream_t id, Stream* event) {
  Turn turn;
  Mark mark = state().events[event];
  Graph* capture = find_stream(id)->capture;
  if (!capture) enqueue(id, [mark] { reach(mark); });
  else if (mark.queue && event->capture != capture) fault("a capture waits for work outside it");
}

void replay(Graph* graph, cudaStream_t id) {
  enqueue(id, [graph] { for (Task& task : state().graphs[graph]) task(); });
}

// Memory

// Large ranges become private copies of one file, and so take no memory until they are written.
void fill_with_poison(void* address, size_t size) {
  static const int tile = [] {
    int file = memfd_create("soft-gpu-poison", MFD_CLOEXEC);
    if (write(file, std::string(TILE, char(POISON)).data(), TILE) != TILE) abort();
    return file;
  }();
  char* place = static_cast<char*>(address);
  for (; size >= TILE && uintptr_t(place) % PAGE == 0; place += TILE, size -= TILE)
    if (mmap(place, TILE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, tile, 0) != place) abort();
  memset(place, POISON, size);
}

void poison(void* id, void* address, size_t size) { enqueue(id, [=] { fill_with_poison(address, size); }); }

// As on a card, an address that a stream has freed is the next that it gets, and a graph's addresses stay its own.
int allocate_poisoned(void** address, size_t size, cudaStream_t id, bool is_ordered) {
  Turn turn;
  void* owner = is_ordered ? owner_of(id) : nullptr;
  LOCK;
  if (charge(size)) return cudaErrorMemoryAllocation;
  *address = nullptr;
  for (Pool* pool : {&state().pools[owner], &state().pools[nullptr]})
    if (auto [first, end] = pool->equal_range(block_size(size)); !*address && first != end)
      *address = pool->extract(std::prev(end)).mapped();
  if (!*address) {
    if (int error = reserve(state().mapped, address, block_size(size))) return error;
    fill_with_poison(*address, block_size(size));
  }
  if (own_capture && owner == own_capture) state().lent_to_graphs.insert(*address);
  return card().device[static_cast<char*>(*address)] = size, 0;
}

int free_poisoned(void* address, cudaStream_t id) {
  Turn turn;
  auto range = [&] { LOCK; return card().device.extract(static_cast<char*>(address)); }();
  if (!range) return 0;
  poison(id, address, range.mapped());
  if (find_stream(id)->capture || !state().lent_to_graphs.count(address))
    state().pools[owner_of(id)].emplace(block_size(range.mapped()), address);
  LOCK;
  return charge(-double(range.mapped()));
}

// The range stays mapped, so that a stale address reads poison.
void retire_range(void* address) { LOCK; state().mapped.insert(card().device.extract(static_cast<char*>(address))); }

int copy(void* to, const void* from, size_t size, cudaStream_t id) {
  auto is_pageable = [](const void* address) { LOCK; return !holds(card().device, address) && !holds(card().pinned, address); };
  if (is_rehearsing && !is_pageable(to)) return 0;
  if (is_pageable(from) && !find_stream(id)->capture) {  // the driver stages these bytes before it returns
    auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
    enqueue(id, [=] { memcpy(to, staged->data(), size); });
  } else {
    enqueue(id, [=] { memmove(to, from, size); });
  }
  return is_pageable(to) ? finish_stream(id) : 0;
}

// Kernels

void note_triton_kernel(const void* function, const char* text) { Turn turn; state().triton_kernels[function] = text; }

int run_kernel(const void* function, const unsigned* grid, void** arguments, cudaStream_t id) {
  if (is_rehearsing) return 0;
  Turn turn;
  if (auto kernel = state().triton_kernels.find(function); kernel != state().triton_kernels.end())
    return launch_triton(kernel->second, grid, arguments, id), 0;
  LOCK;
  return fault(std::string("nothing computes the kernel ") + (card().kernel_names[function] ?: "unnamed")), 0;
}

}  // namespace soft

// For __init__.py and tasks.py

API soft_gpu_set_late(const char* streams) { Turn turn; return finish_all(), state().late = streams, 0; }
API soft_gpu_rehearse(int is_on) { return std::exchange(soft::is_rehearsing, is_on); }
API soft_gpu_is_mapped(const char* first, const char* last) {
  LOCK;
  for (const Ranges* ranges : {&state().mapped, &card().device, &card().pinned})
    if (holds(*ranges, first) && holds(*ranges, last) && ranges->upper_bound(first) == ranges->upper_bound(last)) return 1;
  return 0;
}
extern "C" const char* soft_gpu_take_faults() {
  Turn turn;
  static std::string taken;
  return finish_all(), taken = std::exchange(state().faults, ""), taken.c_str();
}
