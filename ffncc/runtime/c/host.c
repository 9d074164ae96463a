/* Hosts a generated block or model in a C program: maps the code, and lends it threads and scratch memory. */
typedef struct {
  size_t bytes;
  char memory[64] __attribute__((aligned(4096))); /* and as much more as `bytes` leaves */
} host_scratch;

typedef struct {
  int64_t *record;
  host_build build;
  char *code;
  int64_t threads;
  host_scratch *spare_scratch;
} host_block;

/* Every ffncc library in a process defines this name, so the loader gives them all one pool. */
typedef struct {
  int64_t state[POOL_BYTES / 8] __attribute__((aligned(64)));
  pthread_mutex_t lock; /* all zeros is Linux's unlocked mutex */
  char *code;
  int64_t code_bytes, serve, wake, users, started;
  pthread_t threads[MAX_THREADS];
} host_pool;
__attribute__((visibility("default"))) host_pool ffncc_pool_1;
#define POOL ffncc_pool_1

static char *host_executable(const void *code, size_t bytes) {
  char *pages = (char *)host_allocate(bytes);
  if (!pages) return NULL;
  memcpy(pages, code, bytes);
  __builtin___clear_cache(pages, pages + bytes);
  if (!mprotect(pages, bytes, PROT_READ | PROT_EXEC)) return pages;
  munmap(pages, bytes);
  return NULL;
}

static void host_forget_threads(void) {
  memset(POOL.state, 0, sizeof POOL.state);
  memset(&POOL.lock, 0, sizeof POOL.lock);
  POOL.started = 0;
}

__attribute__((constructor)) static void host_watch_forks(void) { pthread_atfork(NULL, NULL, host_forget_threads); }

static void host_wake(void) { ((void (*)(void *))(POOL.code + POOL.wake))(POOL.state); }

static int host_grow(int64_t threads) {
  if (__atomic_load_n(&POOL.started, __ATOMIC_ACQUIRE) + 1 >= threads) return 1;
  sigset_t all, before; /* New threads inherit the mask, which leaves signals to the program's own. */
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  pthread_mutex_lock(&POOL.lock);
  void *(*serve)(void *) = (void *(*)(void *))(POOL.code + POOL.serve);
  while (POOL.started + 1 < threads && !pthread_create(POOL.threads + POOL.started, NULL, serve, POOL.state))
    __atomic_add_fetch(&POOL.started, 1, __ATOMIC_RELEASE);
  int enough = POOL.started + 1 >= threads;
  pthread_mutex_unlock(&POOL.lock);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return enough;
}

static void host_free_scratch(host_scratch *scratch) {
  if (scratch) munmap(scratch, scratch->bytes);
}

static void host_free_block(host_block *block) {
  host_free_weights(&block->build, block->record);
  host_free_scratch(block->spare_scratch);
  if (block->code) munmap(block->code, block->build.code_bytes);
  free(block);
}

/* The stored weights must outlive the block. Gives NULL if memory, or the right to run it, is refused. */
static host_block *host_open(const host_build *build, const void *code, const void *weights, const void *cold,
                             int64_t threads) {
  host_block *block = (host_block *)calloc(1, sizeof *block + 8 * (BLOCK_SETTINGS + build->settings));
  if (!block) return NULL;
  block->record = (int64_t *)(block + 1);
  block->record[BLOCK_POOL] = (int64_t)POOL.state;
  block->build = *build;
  block->code = host_executable(code, build->code_bytes);
  block->threads = threads;
  int ready = block->code && host_prepare(block->record, build, block->code, weights, cold);
  pthread_mutex_lock(&POOL.lock);
  if (ready && !POOL.users) { /* The pool has its own copy, which outlives this block. */
    POOL.code = host_executable(code, build->code_bytes);
    POOL.code_bytes = build->code_bytes, POOL.serve = build->serve, POOL.wake = build->wake;
  }
  ready = ready && POOL.code;
  POOL.users += ready;
  pthread_mutex_unlock(&POOL.lock);
  if (!ready) host_free_block(block);
  return ready ? block : NULL;
}

/* The call gets `more` bytes of scratch than the build names. Gives 0 if memory or a thread is refused. */
static int host_run_with(host_block *block, const void *const *ports, int64_t count, size_t more) {
  typedef void (*entry)(void *, const void *const *, int64_t, int64_t, void *);
  if (!host_grow(block->threads)) return 0;
  size_t bytes = sizeof(host_scratch) + block->build.shared_scratch + block->threads * block->build.thread_scratch + more;
  host_scratch *scratch = __atomic_exchange_n(&block->spare_scratch, NULL, __ATOMIC_ACQ_REL);
  if (!scratch || scratch->bytes < bytes) {
    host_free_scratch(scratch);
    if (!(scratch = (host_scratch *)host_allocate(bytes))) return 0;
    scratch->bytes = bytes;
  }
  ((entry)(block->code + block->build.run))(block->record, ports, count, block->threads, scratch->memory);
  host_free_scratch(__atomic_exchange_n(&block->spare_scratch, scratch, __ATOMIC_ACQ_REL));
  return 1;
}

/* Runs a block, whose `ports` are the inputs and then the outputs. */
static inline int host_run(void *block, const void *const *ports, int64_t tokens) {
  return host_run_with((host_block *)block, ports, tokens, 0);
}

static void host_close(host_block *block) {
  pthread_mutex_lock(&POOL.lock);
  if (--POOL.users == 0) {
    __atomic_store_n(POOL.state + POOL_STOP, 1, __ATOMIC_SEQ_CST);
    host_wake();
    while (POOL.started) pthread_join(POOL.threads[--POOL.started], NULL);
    memset(POOL.state, 0, sizeof POOL.state);
    munmap(POOL.code, POOL.code_bytes);
  }
  pthread_mutex_unlock(&POOL.lock);
  host_free_block(block);
}
