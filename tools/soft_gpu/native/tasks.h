// What computing.cpp offers to operators.cpp.
#pragma once
#include <cstddef>
#include <functional>
#include <string>

namespace soft {

// A piece of the card's work. Like a kernel, it knows addresses and values, and keeps no tensor alive.
using Task = std::function<void()>;

void enqueue(void* stream, Task task);
void poison(void* stream, void* address, size_t size);
void fault(const std::string& text);

// While set, this thread's launches and copies are counted and do nothing, because a task will stand for them.
extern thread_local bool is_rehearsing;

// Is given a Triton kernel's IR, the grid, pointers to its arguments, and the stream.
extern std::function<void(const char*, const unsigned*, void**, void*)> launch_triton;

}  // namespace soft
