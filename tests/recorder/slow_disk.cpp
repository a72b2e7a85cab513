// Preloaded, it makes a recording's disk hang once the file has to grow.
#include <dlfcn.h>
#include <sys/types.h>
#include <unistd.h>

#include <cstdlib>

extern "C" int posix_fallocate(int file, off_t offset, off_t length) {
  static int stalls = 0;
  if (offset > 0 && stalls++ == 0) sleep(atoi(getenv("STALL_SECONDS")));
  return reinterpret_cast<int (*)(int, off_t, off_t)>(dlsym(RTLD_NEXT, "posix_fallocate"))(file, offset, length);
}
