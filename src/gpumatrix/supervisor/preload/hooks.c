// Runs before the `main` of each process of a rank. Only Hydra, its spawned ranks and death tests notice it.
#define _GNU_SOURCE
#include <execinfo.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_FRAMES 32

// Null in a process without a sanitizer, and where GCC has linked that statically.
extern void __sanitizer_set_report_path(const char* path) __attribute__((weak));
extern void __sanitizer_symbolize_pc(void* pc, const char* format, char* text, size_t size) __attribute__((weak));

static const char* target_name(const char* link, char path[PATH_MAX]) {
  ssize_t length = readlink(link, path, PATH_MAX - 1);
  path[length < 0 ? 0 : length] = 0;
  return basename(path);
}

// ASan refuses to start unless it is the first library, but passes over those whose name starts with "linux-".
// So until ASan has looked, this one goes without its folder. Only an ifunc's resolver runs early enough.

static struct link_map* own_entry;
static char* own_path;

static void do_nothing(void) {}

static void (*drop_folder(void))(void) {
  struct link_map* entry = _r_debug.r_map;
  while (entry && entry->l_ld != _DYNAMIC) entry = entry->l_next;
  if (entry) {
    char* letter;
    own_entry = entry;
    own_path = entry->l_name;
    for (letter = own_path; *letter; letter++) {
      if (*letter == '/') entry->l_name = letter + 1;
    }
  }
  return do_nothing;
}

static void resolved_early(void) __attribute__((ifunc("drop_folder")));
static void (*volatile forces_resolution)(void) __attribute__((used)) = resolved_early;

// A death test looks for the sanitizer's report in its child's stderr. There it is also no finding.

// GCC's UBSan starts only at its first report, and reads /proc/self/environ. So the option is changed in place.
static void replace_log_path(char* options) {
  char* start = options ? strstr(options, "log_path='") : NULL;
  for (; start; start = strstr(start + 1, "log_path='")) {
    char* end = strchr(start + strlen("log_path='"), '\'');
    if (!end || (size_t)(end - start) < strlen("log_path=stderr")) continue;
    memset(start, ':', end + 1 - start);
    memcpy(start, "log_path=stderr", strlen("log_path=stderr"));
  }
}

static void report_to_stderr(void) {
  static const char* const names[] = {"ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "MSAN_OPTIONS", "UBSAN_OPTIONS"};
  const char* folder = getenv("GPUMATRIX_SANITIZER_REPORTS");
  char path[PATH_MAX];
  size_t index;
  if (__sanitizer_set_report_path) __sanitizer_set_report_path("stderr");
  for (index = 0; index < sizeof names / sizeof *names; index++) {
    replace_log_path(getenv(names[index]));
    if (__sanitizer_set_report_path || !folder) continue;
    snprintf(path, sizeof path, "%s/%s.%d", folder, names[index], (int)getpid());
    if (symlink("/proc/self/fd/2", path)) folder = NULL;
  }
}

static __thread int is_forking_death_test;

// gtest captures stderr, and forks in AssumeRole. Where its functions have no names, the capture must do.
static void before_fork(void) {
  char text[PATH_MAX];
  void* frames[MOST_FRAMES];
  int depth, has_names = 0;
  is_forking_death_test = strstr(target_name("/proc/self/fd/2", text), "captured_stream.") != NULL;
  if (!is_forking_death_test || !__sanitizer_symbolize_pc) return;
  for (depth = backtrace(frames, MOST_FRAMES); depth--;) {
    __sanitizer_symbolize_pc(frames[depth], "%f", text, sizeof text);
    if (strstr(text, "AssumeRole")) return;
    has_names |= strstr(text, "testing") != NULL;
  }
  is_forking_death_test = !has_names;
}

static void in_forked_child(void) {
  if (is_forking_death_test) report_to_stderr();
}

static void watch_for_death_tests(char** argv) {
  pthread_atfork(before_fork, NULL, in_forked_child);
  for (; *argv; argv++) {
    if (strstr(*argv, "--gtest_internal_run_death_test=") == *argv) report_to_stderr();
  }
}

// Hydra gives way to its stand-in, by whatever path it was started. The stand-in's own Hydra has a variable.

static void replace_hydra(char* stand_in, int argc, char** argv) {
  char path[PATH_MAX];
  if (strcmp(target_name("/proc/self/exe", path), "mpiexec.hydra")) return;
  if (getenv("GPUMATRIX_HAS_STAND_IN")) {
    unsetenv("GPUMATRIX_HAS_STAND_IN");
  } else if (argc) {
    char* words[argc + 2];
    words[0] = stand_in;
    words[1] = path;
    memcpy(words + 2, argv + 1, argc * sizeof *argv);
    execv(stand_in, words);
  }
}

// Hydra has no way to put a program before the ranks of MPI_Comm_spawn. So they give way to inner/start_rank.py.

static void follow_spawned_rank(const char* folder, int argc, char** argv) {
  const char* is_spawned = getenv("PMI_SPAWNED");
  char path[PATH_MAX];
  char* words[argc + 2];
  if (!is_spawned || strcmp(is_spawned, "1") || getenv("GPUMATRIX_IS_FOLLOWED")) return;
  setenv("GPUMATRIX_IS_FOLLOWED", "1", 1);
  snprintf(path, sizeof path, "%s/start", folder);
  words[0] = path;
  memcpy(words + 1, argv, (argc + 1) * sizeof *argv);
  execv(path, words);
}

__attribute__((constructor)) static void start(int argc, char** argv) {
  char* stand_in = getenv("GPUMATRIX_HYDRA_STAND_IN");
  if (own_entry) own_entry->l_name = own_path;
  if (stand_in) replace_hydra(stand_in, argc, argv);
  if (getenv("GPUMATRIX_INNER")) follow_spawned_rank(getenv("GPUMATRIX_INNER"), argc, argv);
  if (getenv("GPUMATRIX_HAS_DEATH_TESTS")) watch_for_death_tests(argv);
}
