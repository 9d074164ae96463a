/* What any C program needs to run generated code: the CPU's features, memory, weights, and a check on stored probes.
 * The constants before this text come from the Python runtime's tables. It is also valid C++, which is how
 * TVM's RPC server builds it. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

/* One target's build. The words of its settings follow it, and then its table of copies. */
typedef struct {
  int64_t features, code_bytes, shared_scratch, thread_scratch, weight_bytes, cold_weight_bytes;
  int64_t run, work, serve, wake, evict, repack; /* offsets in the code */
  int64_t settings, copies; /* It has copies if the weights are stored in another target's layout. */
} host_build;

/* Bit i says that the CPU has feature i of the tables. */
static int64_t host_features(void) {
  int64_t found = 0;
#if defined(__x86_64__)
  static const unsigned table[][5] = CPUID_BITS; /* leaf, subleaf, register, bit, state */
  unsigned r[4], state, high;
  if (__get_cpuid_max(0, NULL) < 7 || !__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[2] & bit_OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
  if ((state & TILE_STATE) && syscall(REQUEST_TILES)) state &= ~TILE_STATE;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++) {
    __cpuid_count(table[i][0], table[i][1], r[0], r[1], r[2], r[3]);
    if ((r[table[i][2]] >> table[i][3] & 1) && (state & table[i][4]) == table[i][4]) found |= (int64_t)1 << i;
  }
#else
  static const unsigned table[] = HWCAP_BITS;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++) found |= (getauxval(AT_HWCAP) >> table[i] & 1) << i;
#endif
  return found;
}

/* The next decimal number, or 0. New C libraries give fscanf and strtol names that old ones lack. */
static long host_read_number(FILE *file) {
  long number = 0;
  for (int digit; (digit = fgetc(file) - '0') >= 0 && digit <= 9;) number = 10 * number + digit;
  return number;
}

/* The affinity mask's cores, or fewer under a container's CPU quota. */
static int64_t host_cores(void) {
  cpu_set_t set;
  long cores = sched_getaffinity(0, sizeof set, &set) ? 1 : CPU_COUNT(&set);
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (file) {
    long quota = host_read_number(file), period = host_read_number(file);
    if (quota && period && quota / period < cores) cores = quota / period;
    fclose(file);
  }
  return cores < 1 ? 1 : cores;
}

static void *host_allocate(size_t bytes) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

/* Pages of a file with no name, which the system can drop while nothing reads them; or else plain memory. */
static void *host_allocate_cold(size_t bytes) {
  const char *folder = getenv("TMPDIR");
  int file = open(folder ? folder : "/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  void *memory = MAP_FAILED;
  if (file >= 0 && !posix_fallocate(file, 0, bytes)) memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (file >= 0) close(file);
  return memory == MAP_FAILED ? host_allocate(bytes) : memory;
}

/* Frees the weights that `host_prepare` repacked. */
static void host_free_weights(const host_build *build, const int64_t *record) {
  if (build->copies && record[BLOCK_WEIGHTS]) munmap((void *)record[BLOCK_WEIGHTS], build->weight_bytes);
  if (build->copies && record[BLOCK_COLD_WEIGHTS]) munmap((void *)record[BLOCK_COLD_WEIGHTS], build->cold_weight_bytes);
}

/* Fills in a record's code, settings and weights. The stored weights are read in place if they have the build's
 * layout, and are otherwise repacked. Gives 0 if memory is refused. */
static int host_prepare(int64_t *record, const host_build *build, const char *code, const void *hot, const void *cold) {
  const int64_t *settings = (const int64_t *)(build + 1);
  memcpy(record + BLOCK_SETTINGS, settings, 8 * build->settings);
  record[BLOCK_WORK] = (int64_t)(code + build->work);
  record[BLOCK_WEIGHTS] = (int64_t)hot, record[BLOCK_COLD_WEIGHTS] = (int64_t)cold;
  if (!build->copies) return 1;
  void *own = host_allocate(build->weight_bytes);
  void *own_cold = build->cold_weight_bytes ? host_allocate_cold(build->cold_weight_bytes) : NULL;
  record[BLOCK_WEIGHTS] = (int64_t)own, record[BLOCK_COLD_WEIGHTS] = (int64_t)own_cold;
  if (!own || (build->cold_weight_bytes && !own_cold)) return 0;
  typedef void (*repack)(const int64_t *, int64_t, const void *const *);
  const void *memories[] = {hot, cold, own, own_cold};
  ((repack)(code + build->repack))(settings + build->settings, build->copies, memories);
  return 1;
}

/* Each input's rows follow those of the one before. A token's outputs lie side by side in `exact`. */
typedef struct {
  size_t tokens;
  const void *inputs, *exact, *allowed;
} host_probes;

typedef int host_runner(void *block, const void *const *ports, int64_t tokens);

/* Gives 1 if every answer is right, 0 if one is not, and -1 if the block could not run. */
static inline int host_check(host_runner *run, void *block, const host_probes *probes, const size_t *widths,
                             size_t inputs, size_t outputs) {
  size_t tokens = probes->tokens, count = inputs + outputs, floats = 1;
  for (size_t port = inputs; port < count; port++) floats += tokens * widths[port];
  const float **ports = (const float **)malloc(sizeof *ports * count + sizeof(float) * floats);
  if (!ports) return -1;
  for (size_t port = 0; port < count; port++)
    ports[port] = port == 0        ? (const float *)probes->inputs
                  : port == inputs ? (const float *)(ports + count)
                                   : ports[port - 1] + tokens * widths[port - 1];
  int verdict = run(block, (const void *const *)ports, tokens) ? 1 : -1;
  const double *exact = (const double *)probes->exact, *allowed = (const double *)probes->allowed;
  for (size_t token = 0; token < tokens && verdict > 0; token++)
    for (size_t port = inputs; port < count; port++, allowed++) {
      double squares = 0;
      for (const float *y = ports[port] + token * widths[port], *end = y + widths[port]; y < end; y++, exact++)
        squares += (*y - *exact) * (*y - *exact);
      if (!(squares <= *allowed * *allowed)) verdict = 0;
    }
  free(ports);
  return verdict;
}

/* Takes the file of that name into the library. */
#define EMBED(symbol, section, alignment)                                                                     \
  __asm__(".pushsection " section "\n.balign " #alignment "\n" #symbol ": .incbin \"" #symbol "\"\n.popsection"); \
  extern const char symbol[] __attribute__((visibility("hidden")));
