// A library that uses NVTX while the loader holds its lock, and as late in an exit as a library can.
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

__attribute__((constructor)) static void loaded() {
  usleep(300'000);
  nvtxDomainCreateA("constructor");
}

__attribute__((destructor)) static void unloaded() { nvtxMarkA("destructor"); }
