// A kernel that was built for the CPU, and one launch of it.
#pragma once
#include <vector>

struct Kernel { int arguments; bool (*run)(void** arguments, const unsigned* extents); };
struct Launch {
  const Kernel* kernel;
  unsigned extents[3];
  std::vector<void*> arguments;
  bool run() { return kernel->run(arguments.data(), extents); }
};
