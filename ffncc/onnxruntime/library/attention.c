
/* The operator softmax(masked(scale * q @ k)) @ v. Its inputs are q, k, v and any masks, and all broadcast as in
 * MatMul and Add. `axes` says where q, k, v and the result keep each of the formula's axes, so that none of them
 * is transposed in memory. This only describes the tensors to the generated code. */
enum { Q, K, V, RESULT, FIRST_MASK, OPERANDS = FIRST_MASK + MOST_MASKS };
enum { BATCH, HEAD, ROW, COLUMN };

/* OperandField and AttentionPort, in runtime/abi.py */
typedef struct {
  const void *data;
  int64_t strides[4], mask_kind;
  double fill;
} operand;

typedef struct {
  int64_t sizes[4], depth, width; /* `sizes` are the scores'. */
  double scale;
  int64_t zeroes_nan, masks;
  operand operands[OPERANDS];
} attention_ports;

typedef struct {
  thread_estimate estimate;
  const attention *attention;
  const attention_variant *variant;
  size_t rank;
  int64_t axes[4 * FIRST_MASK], record[BLOCK_SETTINGS];
  attention_ports ports; /* Each call adds its tensors to a copy. */
} attention_kernel;

static status run_attention(attention_kernel *kernel, void *call, const attention_ports *ports) {
  typedef void measure(const void *, int64_t, int64_t *);
  const attention_variant *variant = kernel->variant;
  int64_t threads = threads_of(&kernel->estimate), bytes;
  ((measure *)(variant->code + variant->scratch))(ports, threads, &bytes);
  return run_generated(variant->code + variant->run, kernel->record, ports, ports->sizes[ROW], threads, bytes,
                       &kernel->estimate, call);
}

static int run_attention_probes(void *opened, const void *const *rows, int64_t tokens) {
  attention_kernel *kernel = opened;
  int64_t depth = kernel->attention->probe_widths[Q], width = kernel->attention->probe_widths[V];
  attention_ports ports = {.sizes = {1, 1, tokens, tokens}, .depth = depth, .width = width, .scale = 1, .masks = 1};
  ports.operands[Q] = (operand){.data = rows[0], .strides = {0, 0, depth, 1}};
  ports.operands[K] = (operand){.data = rows[1], .strides = {0, 0, 1, depth}};
  ports.operands[V] = (operand){.data = rows[2], .strides = {0, 0, width, 1}};
  ports.operands[FIRST_MASK] = (operand){.data = rows[3], .strides = {0, 0, tokens, 1}};
  ports.operands[RESULT] = (operand){.data = rows[4], .strides = {0, 0, width, 1}};
  return !run_attention(kernel, NULL, &ports);
}

static status read_attention_node(const void *node, attention_kernel *own) {
  size_t inputs, outputs, count = sizeof own->axes / sizeof *own->axes;
  int64_t number, kinds[MOST_MASKS];
  float scale, fills[MOST_MASKS];
  TRY(ort.int_attribute(node, "number", &number));
  TRY(ort.ints_attribute(node, "axes", own->axes, &count));
  TRY(ort.int_attribute(node, "zeroes_nan", &own->ports.zeroes_nan));
  TRY(ort.float_attribute(node, "scale", &scale));
  TRY(ort.count_inputs(node, &inputs));
  TRY(ort.count_outputs(node, &outputs));
  size_t rank = count / FIRST_MASK, masks = inputs - RESULT;
  int is_sound = (count == 12 || count == 16) && masks <= MOST_MASKS && outputs == 1 && (size_t)number < model.attention_count;
  for (size_t place = 0; is_sound && place < FIRST_MASK; place++) {
    size_t seen = 0;
    for (const int64_t *axis = own->axes + place * rank; axis < own->axes + (place + 1) * rank; axis++)
      seen |= (size_t)*axis < rank ? 1 << *axis : 0;
    is_sound = seen + 1 == (size_t)1 << rank;
  }
  if (is_sound && masks) {
    size_t kind_count = MOST_MASKS, fill_count = MOST_MASKS;
    TRY(ort.ints_attribute(node, "mask_kinds", kinds, &kind_count));
    TRY(ort.floats_attribute(node, "fills", fills, &fill_count));
    is_sound = kind_count == masks && fill_count == masks;
  }
  if (!is_sound) return refuse("an attention node is malformed: %s", NOT_OURS);
  own->attention = model.attentions + number, own->rank = rank, own->ports.scale = scale, own->ports.masks = masks;
  for (size_t mask = 0; mask < masks; mask++)
    own->ports.operands[FIRST_MASK + mask] = (operand){.mask_kind = kinds[mask], .fill = fills[mask]};
  return NULL;
}

static status prepare_attention(const void *node, attention_kernel *kernel) {
  TRY(read_attention_node(node, kernel));
  const attention *own = kernel->attention;
  kernel->variant = own->variants;
  for (int64_t features = host_features(); kernel->variant->features & ~features;)
    if (++kernel->variant == own->variants + own->variant_count) return refuse_cpu();
  kernel->record[BLOCK_WORK] = (int64_t)(kernel->variant->code + kernel->variant->work);
  lend_session_threads(kernel->record);
  int verdict = host_check(run_attention_probes, kernel, &own->probes, own->probe_widths, 4, 1);
  return verdict > 0 ? NULL : refuse_code(verdict);
}

static status create_attention(const definition *op, const void *api, const void *node, void **made) {
  (void)op, (void)api;
  attention_kernel *kernel = open_kernel(sizeof *kernel);
  status failure = kernel ? prepare_attention(node, kernel) : out_of_memory();
  if (failure) close_kernel(kernel);
  else *made = kernel;
  return failure;
}

/* Fills in where `x` lies, and its four sizes. `axes` is NULL if they are in order. Any that are missing are the first. */
static void describe_operand(const tensor *x, const int64_t *axes, operand *seen, int64_t *sizes) {
  seen->data = x->data;
  for (size_t at = 0; at < 4 - x->rank; at++) sizes[at] = 1;
  for (size_t place = 0; place < x->rank; place++) {
    size_t axis = axes ? (size_t)axes[place] : place, at = 4 - x->rank + place;
    sizes[at] = x->sizes[axis], seen->strides[at] = x->sizes[axis] > 1;
    while (++axis < x->rank) seen->strides[at] *= x->sizes[axis];
  }
}

static status describe_inputs(const attention_kernel *kernel, void *call, tensor *x, attention_ports *ports) {
  int64_t sizes[OPERANDS][4], fits = 1;
  for (int axis = BATCH; axis <= COLUMN; axis++) ports->sizes[axis] = 1;
  for (size_t input = 0; input < RESULT + (size_t)ports->masks; input++, x++) {
    size_t place = input + (input >= RESULT);
    TRY(read_input(call, input, x));
    if (place < RESULT ? x->rank != kernel->rank : x->rank > kernel->rank)
      return refuse("attention was given a tensor with %zu axes", x->rank);
    describe_operand(x, place < RESULT ? kernel->axes + place * x->rank : NULL, ports->operands + place, sizes[place]);
    for (int axis = BATCH; axis <= COLUMN; axis++)
      if (axis < ROW || place >= RESULT || place == (axis == ROW ? Q : K)) fits &= broadcast(ports->sizes + axis, sizes[place][axis]);
  }
  ports->depth = sizes[Q][COLUMN], ports->width = sizes[V][COLUMN];
  if (!fits || ports->sizes[COLUMN] != sizes[V][ROW] || ports->depth != sizes[K][ROW])
    return refuse("the shapes of attention's inputs do not broadcast; do the model's inputs agree in their sizes?");
  const attention *own = kernel->attention;
  if ((own->depth && own->depth != ports->depth) || (own->width && own->width != ports->width))
    return refuse("attention was given heads of another size than the model declares");
  return NULL;
}

static status attend_tensors(attention_kernel *kernel, void *call, void **copies) {
  attention_ports ports = kernel->ports;
  size_t inputs = RESULT + ports.masks;
  tensor tensors[OPERANDS], *y = tensors + inputs;
  TRY(describe_inputs(kernel, call, tensors, &ports));
  const int64_t *axes = kernel->axes + RESULT * kernel->rank;
  int64_t sizes[4] = {ports.sizes[BATCH], ports.sizes[HEAD], ports.sizes[ROW], ports.width};
  y->rank = kernel->rank;
  for (size_t place = 0; place < y->rank; place++) y->sizes[axes[place]] = sizes[4 - y->rank + place];
  TRY(make_output(call, 0, y));
  if (!bytes_of(y)) return NULL;
  if (!ports.sizes[COLUMN]) return memset(y->data, 0, bytes_of(y)), NULL;
  TRY(separate_inputs(tensors, inputs, 1, copies));
  for (size_t input = 0; input < inputs; input++) ports.operands[input + (input >= RESULT)].data = tensors[input].data;
  describe_operand(y, axes, ports.operands + RESULT, sizes);
  static const float zero; /* The product of rows with no channels is that of two zeros. */
  if (!ports.depth) ports.depth = 1, ports.operands[Q] = ports.operands[K] = (operand){.data = &zero};
  return run_attention(kernel, call, &ports);
}

static status compute_attention(void *opened, void *call) {
  void *copies[OPERANDS] = {0};
  status failure = attend_tensors(opened, call, copies);
  for (size_t place = 0; place < OPERANDS; place++) free(copies[place]);
  return failure;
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
