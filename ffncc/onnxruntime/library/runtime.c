
/* The part of ONNX Runtime's C interface, version 17, that the operators use. Its table of functions only
 * ever grows at the end, so each keeps its place. */
#include <stdarg.h>

enum { API_VERSION = 17, INVALID_ARGUMENT = 2 };
enum { FLOAT32 = 1, UINT8 = 2 };   /* ONNX's numbers for the types */
enum { REQUIRED = 0, VARIADIC = 2 }; /* A last port may stand for any number. */
enum { MOST_AXES = 32 };

typedef struct failure *status; /* NULL if all is well */
typedef void task(void *shared, size_t seat);

/* Each function's offset in OrtApi and its name there, then its result, name and parameters here. */
#define ORT_FUNCTIONS(X) \
  X(0, CreateStatus, status, make_status, (int code, const char *message)) \
  X(26, CreateCustomOpDomain, status, make_domain, (const char *name, void **domain)) \
  X(27, CustomOpDomain_Add, status, add_operator, (void *domain, const void *definition)) \
  X(28, AddCustomOpDomain, status, add_domain, (void *options, void *domain)) \
  X(51, GetTensorMutableData, status, data_of, (const void *value, void **data)) \
  X(61, GetDimensionsCount, status, rank_of, (const void *layout, size_t *rank)) \
  X(62, GetDimensions, status, sizes_of, (const void *layout, int64_t *sizes, size_t rank)) \
  X(65, GetTensorTypeAndShape, status, layout_of, (const void *value, void **layout)) \
  X(85, KernelInfoGetAttribute_float, status, float_attribute, (const void *node, const char *name, float *value)) \
  X(86, KernelInfoGetAttribute_int64, status, int_attribute, (const void *node, const char *name, int64_t *value)) \
  X(90, KernelContext_GetInput, status, input, (const void *call, size_t place, const void **value)) \
  X(91, KernelContext_GetOutput, status, output, (void *call, size_t place, const int64_t *sizes, size_t rank, void **value)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void, free_layout, (void *layout)) \
  X(162, KernelInfoGetAttributeArray_float, status, floats_attribute, (const void *node, const char *name, float *values, size_t *count)) \
  X(163, KernelInfoGetAttributeArray_int64, status, ints_attribute, (const void *node, const char *name, int64_t *values, size_t *count)) \
  X(230, KernelInfo_GetInputCount, status, count_inputs, (const void *node, size_t *count)) \
  X(231, KernelInfo_GetOutputCount, status, count_outputs, (const void *node, size_t *count)) \
  X(249, KernelInfoGetConstantInput_tensor, status, constant_input, (const void *node, size_t place, int *is_constant, const void **value)) \
  X(274, KernelContext_ParallelFor, status, in_parallel, (const void *call, task *work, size_t seats, size_t batches, void *shared))

#define DECLARE(offset, api_name, result, name, parameters) result (*name) parameters;
static struct { ORT_FUNCTIONS(DECLARE) } ort;

typedef struct {
  void *const *(*functions)(uint32_t version);
  const char *(*release)(void);
} entry_points;

/* The runtime reads the fields up to `last_opset`. */
typedef struct definition definition;
struct definition {
  uint32_t version;
  void *old_create;
  const char *(*name)(const definition *), *(*provider)(const definition *);
  int (*input_type)(const definition *, size_t);
  size_t (*inputs)(const definition *);
  int (*output_type)(const definition *, size_t);
  size_t (*outputs)(const definition *);
  void *old_compute;
  void (*destroy)(void *kernel);
  int (*input_kind)(const definition *, size_t), (*output_kind)(const definition *, size_t);
  int (*input_memory)(const definition *, size_t);
  int (*least_inputs)(const definition *), (*inputs_are_alike)(const definition *);
  int (*least_outputs)(const definition *), (*outputs_are_alike)(const definition *);
  status (*create)(const definition *, const void *api, const void *node, void **kernel);
  status (*compute)(void *kernel, void *call);
  void *infer_shapes;
  int (*first_opset)(const definition *), (*last_opset)(const definition *);
  const char *own_name;
  size_t byte_inputs; /* So many inputs of bytes come before those of floats. */
};

static const char *name_of(const definition *op) { return op->own_name; }
static const char *the_cpu(const definition *op) { return (void)op, "CPUExecutionProvider"; }
static int input_type(const definition *op, size_t place) { return place < op->byte_inputs ? UINT8 : FLOAT32; }
static int input_kind(const definition *op, size_t place) { return place < op->byte_inputs ? REQUIRED : VARIADIC; }
static size_t input_count(const definition *op) { return op->byte_inputs + 1; }
static int output_type(const definition *op, size_t place) { return (void)op, (void)place, FLOAT32; }
static int output_kind(const definition *op, size_t place) { return (void)op, (void)place, VARIADIC; }
static size_t output_count(const definition *op) { return (void)op, 1; }
static int usual_memory(const definition *op, size_t place) { return (void)op, (void)place, 0; }
static int one(const definition *op) { return (void)op, 1; }

#define EVERY_OPERATOR                                                                                       \
  .version = API_VERSION, .name = name_of, .provider = the_cpu, .input_type = input_type,                    \
  .inputs = input_count, .output_type = output_type, .outputs = output_count, .input_kind = input_kind,      \
  .output_kind = output_kind, .input_memory = usual_memory, .least_inputs = one, .inputs_are_alike = one,    \
  .least_outputs = one, .outputs_are_alike = one, .first_opset = one, .last_opset = one

#define TRY(call)              \
  do {                         \
    status failed = (call);    \
    if (failed) return failed; \
  } while (0)

__attribute__((format(printf, 1, 2))) static status refuse(const char *format, ...) {
  char message[400] = "ffncc: ";
  va_list values;
  va_start(values, format);
  vsnprintf(message + strlen(message), sizeof message - strlen(message), format, values);
  va_end(values);
  return ort.make_status(INVALID_ARGUMENT, message);
}

static status out_of_memory(void) { return refuse("the system cannot allocate memory"); }

typedef struct {
  void *data;
  size_t rank;
  int64_t sizes[MOST_AXES];
} tensor;

static status read_tensor(const void *value, tensor *found) {
  void *layout;
  if (!value) return refuse("a node lacks one of its tensors");
  TRY(ort.layout_of(value, &layout));
  status failure = ort.rank_of(layout, &found->rank);
  if (!failure && found->rank > MOST_AXES) failure = refuse("a tensor has over %d axes", MOST_AXES);
  if (!failure) failure = ort.sizes_of(layout, found->sizes, found->rank);
  ort.free_layout(layout);
  return failure ? failure : ort.data_of(value, &found->data);
}

static status read_input(const void *call, size_t place, tensor *found) {
  const void *value = NULL;
  TRY(ort.input(call, place, &value));
  return read_tensor(value, found);
}

/* Takes the rank and the sizes, and fills in the data. */
static status make_output(void *call, size_t place, tensor *wanted) {
  void *value = NULL;
  TRY(ort.output(call, place, wanted->sizes, wanted->rank, &value));
  return value ? ort.data_of(value, &wanted->data) : refuse("a node lacks one of its outputs");
}

/* Widens `size` as broadcasting does. Gives 0 if the two do not agree. */
static int broadcast(int64_t *size, int64_t other) {
  if (*size == 1) *size = other;
  return other == 1 || other == *size;
}

/* The size of a session's pool cannot be read, and work that is cut for too many threads is slow. So each
 * kernel counts the threads that come, and plans for fewer than the machine has once fewer have come. */
typedef struct {
  int64_t most_seen, wanted, cores;
} thread_estimate;

static int64_t threads_of(const thread_estimate *own) { return __atomic_load_n(&own->wanted, __ATOMIC_RELAXED); }

typedef struct {
  task *work;
  void *shared;
  int64_t number, seats, arrived;
} team;

static void join_team(void *opened, size_t turn) {
  static __thread int64_t last_joined;
  team *own = opened;
  if ((void)turn, last_joined == own->number) return;
  last_joined = own->number;
  int64_t seat = __atomic_fetch_add(&own->arrived, 1, __ATOMIC_RELAXED);
  if (seat < own->seats) own->work(own->shared, seat);
}

/* `work` claims tasks until none is left. One more thread than wanted is called, to see whether it comes. */
static status on_threads(thread_estimate *own, void *call, task *work, void *shared, int64_t threads) {
  static int64_t teams;
  team called = {work, shared, __atomic_add_fetch(&teams, 1, __ATOMIC_RELAXED), threads, 0};
  int64_t wanted = threads_of(own), seen = __atomic_load_n(&own->most_seen, __ATOMIC_RELAXED);
  TRY(ort.in_parallel(call, join_team, threads + (threads == wanted && wanted < own->cores), 0, &called));
  if (called.arrived > seen) __atomic_store_n(&own->most_seen, seen = called.arrived, __ATOMIC_RELAXED);
  /* With under two, no thread would ever be called again. */
  if (seen < threads) __atomic_store_n(&own->wanted, seen < 2 ? 2 : seen, __ATOMIC_RELAXED);
  if (seen > wanted) __atomic_store_n(&own->wanted, own->cores, __ATOMIC_RELAXED);
  return NULL;
}

/* All of a library's kernels share their scratch memory, so that it stays in the caches from layer to layer.
 * Runs that overlap each get their own. */
typedef struct scratch {
  struct scratch *next;
  size_t bytes;
  void *call;
  thread_estimate *estimate;
  status failure;
  _Alignas(4096) char memory[];
} scratch;

static struct {
  pthread_mutex_t lock;
  scratch *spare;
  int64_t kernels;
} common = {.lock = PTHREAD_MUTEX_INITIALIZER};

static scratch *take_scratch(size_t bytes) {
  pthread_mutex_lock(&common.lock);
  scratch *taken = common.spare;
  if (taken) common.spare = taken->next;
  pthread_mutex_unlock(&common.lock);
  if (taken && taken->bytes < sizeof *taken + bytes) munmap(taken, taken->bytes), taken = NULL;
  if (!taken && (taken = host_allocate(sizeof *taken + bytes))) taken->bytes = sizeof *taken + bytes;
  if (taken) taken->failure = NULL;
  return taken;
}

static status return_scratch(scratch *taken) {
  status failure = taken->failure;
  pthread_mutex_lock(&common.lock);
  taken->next = common.spare, common.spare = taken;
  pthread_mutex_unlock(&common.lock);
  return failure;
}

/* Every kernel starts with its thread_estimate. */
static void *open_kernel(size_t bytes) {
  thread_estimate *kernel = calloc(1, bytes);
  if (!kernel) return NULL;
  kernel->wanted = kernel->cores = host_cores();
  pthread_mutex_lock(&common.lock);
  common.kernels++;
  pthread_mutex_unlock(&common.lock);
  return kernel;
}

static void close_kernel(void *kernel) {
  if (!kernel) return;
  free(kernel);
  pthread_mutex_lock(&common.lock);
  common.kernels--;
  for (scratch *spare; !common.kernels && (spare = common.spare); munmap(spare, spare->bytes)) common.spare = spare->next;
  pthread_mutex_unlock(&common.lock);
}

typedef struct {
  void (*work)(void *);
  void *job;
} generated;

static void do_generated(void *shared, size_t seat) { (void)seat, ((generated *)shared)->work(((generated *)shared)->job); }

/* The generated code's job is the start of its scratch memory, which leads to the call that it serves. */
static void on_session_threads(void (*work)(void *), void *job, int64_t unused, int64_t flags, int64_t threads) {
  scratch *own = (scratch *)((char *)job - __builtin_offsetof(scratch, memory));
  (void)unused, (void)flags;
  if (!own->call) work(job);
  else if (!own->failure) own->failure = on_threads(own->estimate, own->call, do_generated, &(generated){work, job}, threads);
}

static void lend_session_threads(int64_t *record) {
  static int64_t no_pool[POOL_BYTES / 8]; /* A call on one thread is given a pool, and leaves it alone. */
  record[BLOCK_BORROWED] = (int64_t)on_session_threads, record[BLOCK_POOL] = (int64_t)no_pool;
}

/* Runs an `ffncc_run` in so many `bytes` of scratch. Without a `call`, this thread does all the work. */
static status run_generated(const char *run, int64_t *record, const void *ports, int64_t tokens, int64_t threads,
                            size_t bytes, thread_estimate *estimate, void *call) {
  typedef void entry(void *, const void *, int64_t, int64_t, void *);
  scratch *own = take_scratch(bytes);
  if (!own) return out_of_memory();
  own->call = call, own->estimate = estimate;
  ((entry *)run)(record, ports, tokens, threads, own->memory);
  return return_scratch(own);
}

static const char NOT_OURS[] = "the model and this library were not written together, or one is damaged";

static status refuse_cpu(void) {
  return refuse("this CPU runs none of the library's instruction sets (%s); accelerate the model again, "
                "without --target or with --also", model.targets);
}

/* `verdict` is that of a `host_check` which did not pass. */
static status refuse_code(int verdict) {
  return verdict ? out_of_memory() : refuse("the code gave wrong answers on its stored probes; do not use it on this CPU");
}
