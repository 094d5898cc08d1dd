// Notes which variables a server's libraries read while they are loaded. reads.py takes the names.
#define _GNU_SOURCE
#include <string.h>

extern char** environ;

char gpumatrix_names[1 << 16];  // each ends with a zero
int gpumatrix_size = -1;        // negative while nothing is noted; past the array where names were lost

char* getenv(const char* name) {
  size_t length = strlen(name);
  char** entry;
  if (gpumatrix_size >= 0 && (size_t)gpumatrix_size < sizeof gpumatrix_names) {
    size_t start = __atomic_fetch_add(&gpumatrix_size, length + 1, __ATOMIC_RELAXED);
    if (start + length < sizeof gpumatrix_names) memcpy(gpumatrix_names + start, name, length + 1);
  }
  for (entry = environ; length && entry && *entry; entry++) {
    if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
  }
  return NULL;
}

char* secure_getenv(const char* name) { return getenv(name); }
