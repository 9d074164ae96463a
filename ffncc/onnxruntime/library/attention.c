
/* The operator softmax(masked(scale * q @ k)) @ v, in float32. Its inputs are q, k, v and any masks, and all
 * broadcast as in MatMul and Add. The masks apply in order: each is added to the scores, or is a condition of
 * ones and zeros that puts its fill in their place. `axes` says where q, k, v and the result keep each of the
 * formula's axes, so that none of them is transposed in memory. */
enum { Q, K, V, RESULT, FIRST_MASK, OPERANDS = FIRST_MASK + MOST_MASKS };
enum { ADD, FILL_WHERE_TRUE, FILL_WHERE_FALSE }; /* MaskKind, in attention.py */
enum { BATCH, HEAD, ROW, COLUMN };
enum { QUERIES_AT_ONCE = 24 }; /* Their scores stay in the first cache up to about 256 keys. */
/* Handing work to another thread pays from about this many multiplications. */
enum { WORK_WORTH_A_THREAD = 250000 };

typedef struct {
  float *data;
  int64_t sizes[4], strides[4]; /* The stride of an axis of size 1 is 0. */
} view;

typedef struct {
  thread_estimate estimate;
  const target *target;
  size_t rank, masks;
  int64_t axes[4 * FIRST_MASK], mask_kinds[MOST_MASKS], zeroes_nan;
  float scale, fills[MOST_MASKS];
} attention_kernel;

struct attention_job {
  const attention_kernel *kernel;
  view views[OPERANDS];
  int64_t heads, queries, keys, depth, width;
  int64_t parts, tasks, claimed, threads; /* Each head's queries are cut into parts. */
  size_t floats;                          /* of each thread's memory */
  float *memory;
};

static int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

static float *start_of(const attention_job *job, size_t operand, int64_t head) {
  const view *x = job->views + operand;
  return x->data + head / job->heads * x->strides[BATCH] + head % job->heads * x->strides[HEAD];
}

static status create_attention(const definition *op, const void *api, const void *node, void **made) {
  attention_kernel own;
  size_t target, inputs, outputs, count = sizeof own.axes / sizeof *own.axes;
  (void)op, (void)api;
  TRY(choose_target(&target));
  TRY(ort.ints_attribute(node, "axes", own.axes, &count));
  TRY(ort.int_attribute(node, "zeroes_nan", &own.zeroes_nan));
  TRY(ort.float_attribute(node, "scale", &own.scale));
  TRY(ort.count_inputs(node, &inputs));
  TRY(ort.count_outputs(node, &outputs));
  own.target = targets + target, own.rank = count / FIRST_MASK, own.masks = inputs - RESULT;
  int is_sound = (count == 12 || count == 16) && own.masks <= MOST_MASKS && outputs == 1;
  for (size_t operand = 0; is_sound && operand < FIRST_MASK; operand++) {
    size_t seen = 0;
    for (const int64_t *axis = own.axes + operand * own.rank; axis < own.axes + (operand + 1) * own.rank; axis++)
      seen |= (size_t)*axis < own.rank ? 1 << *axis : 0;
    is_sound = seen + 1 == (size_t)1 << own.rank;
  }
  if (is_sound && own.masks) {
    size_t kinds = MOST_MASKS, fills = MOST_MASKS;
    TRY(ort.ints_attribute(node, "mask_kinds", own.mask_kinds, &kinds));
    TRY(ort.floats_attribute(node, "fills", own.fills, &fills));
    is_sound = kinds == own.masks && fills == own.masks;
  }
  if (!is_sound) return refuse("an attention node is malformed: %s", NOT_OURS);
  if (!(*made = open_kernel(sizeof own))) return out_of_memory();
  own.estimate = *(thread_estimate *)*made;
  *(attention_kernel *)*made = own;
  return NULL;
}

/* `axes` is NULL if they are in order. Any that are missing are the first ones. */
static view view_of(const tensor *x, const int64_t *axes) {
  view seen = {x->data, {1, 1, 1, 1}, {0}};
  for (size_t place = 0; place < x->rank; place++) {
    size_t axis = axes ? (size_t)axes[place] : place, at = 4 - x->rank + place;
    seen.sizes[at] = x->sizes[axis], seen.strides[at] = x->sizes[axis] > 1;
    while (++axis < x->rank) seen.strides[at] *= x->sizes[axis];
  }
  return seen;
}

static status describe_job(const attention_kernel *kernel, void *call, attention_job *job) {
  view *views = job->views;
  int64_t sizes[4] = {1, 1, 1, 1}, fits = 1;
  tensor x;
  for (size_t place = 0; place < RESULT + kernel->masks; place++) {
    TRY(read_input(call, place, &x));
    if (place < RESULT ? x.rank != kernel->rank : x.rank > kernel->rank)
      return refuse("attention was given a tensor with %zu axes", x.rank);
    view *seen = views + place + (place >= RESULT);
    *seen = view_of(&x, place < RESULT ? kernel->axes + place * x.rank : NULL);
    for (int axis = BATCH; axis <= COLUMN; axis++)
      if (axis < ROW || place >= RESULT || place == (axis == ROW ? Q : K)) fits &= broadcast(sizes + axis, seen->sizes[axis]);
  }
  if (!fits || sizes[COLUMN] != views[V].sizes[ROW] || views[Q].sizes[COLUMN] != views[K].sizes[ROW])
    return refuse("the shapes of attention's inputs do not broadcast; do the model's inputs agree in their sizes?");
  job->heads = sizes[HEAD], job->queries = sizes[ROW], job->keys = sizes[COLUMN];
  job->depth = views[Q].sizes[COLUMN], job->width = sizes[COLUMN] = views[V].sizes[COLUMN];
  const int64_t *axes = kernel->axes + RESULT * kernel->rank;
  x.rank = kernel->rank;
  for (size_t place = 0; place < x.rank; place++) x.sizes[axes[place]] = sizes[4 - x.rank + place];
  TRY(make_output(call, 0, &x));
  views[RESULT] = view_of(&x, axes);
  job->tasks = job->queries && job->width ? sizes[BATCH] * sizes[HEAD] : 0;
  return NULL;
}

static void take_attention_tasks(void *shared, size_t seat) {
  attention_job *job = shared;
  /* Runs of neighbouring heads, which get shorter towards the end. */
  for (int64_t first, left; (left = job->tasks - __atomic_load_n(&job->claimed, __ATOMIC_RELAXED)) > 0;) {
    int64_t count = 1 + left / (2 * job->threads);
    first = __atomic_fetch_add(&job->claimed, count, __ATOMIC_RELAXED);
    for (int64_t number = first; number < first + count && number < job->tasks; number++)
      job->kernel->target->attend(job, number, number + 1 < first + count, job->memory + seat * job->floats);
  }
}

static status compute_attention(void *opened, void *call) {
  attention_job job = {.kernel = opened, .parts = 1};
  TRY(describe_job(opened, call, &job));
  if (!job.tasks) return NULL;
  double work = (double)job.tasks * (job.queries + 8) * job.keys * (job.depth + job.width); /* with the packing */
  int64_t threads = threads_of(opened);
  if (work < WORK_WORTH_A_THREAD * threads) threads = 1 + work / WORK_WORTH_A_THREAD;
  while (threads > 1 && job.tasks < 4 * threads && job.queries >= 4 * QUERIES_AT_ONCE * job.parts) job.parts *= 2, job.tasks *= 2;
  job.threads = threads = threads < job.tasks ? threads : job.tasks;
  int64_t panel = 2 * job.kernel->target->lanes, keys = round_up(job.keys, panel), width = round_up(job.width, panel);
  job.floats = round_up(keys * (job.depth + width + QUERIES_AT_ONCE + 1) + QUERIES_AT_ONCE * (job.depth + width), 1024);
  scratch *own = take_scratch(sizeof(float) * job.floats * threads);
  if (!own) return out_of_memory();
  job.memory = (float *)own->memory;
  if (threads > 1) own->failure = on_threads(opened, call, take_attention_tasks, &job, threads);
  else take_attention_tasks(&job, 0);
  return return_scratch(own);
}

static const definition attention_operator = {
    EVERY_OPERATOR, .create = create_attention, .compute = compute_attention, .destroy = close_kernel, .own_name = "Attention"};

__attribute__((visibility("default"))) status RegisterCustomOps(void *options, const entry_points *runtime) {
  /* A session reads the domain for as long as it lives, so it is made once and never freed. */
  static void *domain;
  static void *const *known;
  void *const *functions = runtime->functions(API_VERSION);
  if (!functions) {
    memcpy(&ort.make_status, runtime->functions(1), sizeof(void *));
    return refuse("this library needs ONNX Runtime 1.17 or later, and this is %s", runtime->release());
  }
  status failure = NULL;
  pthread_mutex_lock(&common.lock);
  if (!known) {
#define FIND(offset, api_name, result, name, parameters) memcpy(&ort.name, functions + offset, sizeof(void *));
    ORT_FUNCTIONS(FIND)
    failure = ort.make_domain(model.domain, &domain);
    if (!failure) failure = ort.add_operator(domain, &partition_operator);
    if (!failure) failure = ort.add_operator(domain, &attention_operator);
    if (!failure) known = functions;
  }
  pthread_mutex_unlock(&common.lock);
  return failure ? failure : ort.add_domain(options, domain);
}
