
/* The operator that runs one partition. Its inputs are the packed weights, those that only a redone token reads,
 * and the partition's own. The model only names a partition by its number: all code is the library's. */
enum { HOT, COLD, FIRST_INPUT };

typedef struct {
  thread_estimate estimate;
  const partition *partition;
  const variant *variant;
  int cold_is_checked;
  int64_t record[];
} partition_kernel;

static int is_intact(const char *tensor, const weights *part) {
  uint64_t sum = 0, word;
  for (size_t place = 0; place < part->bytes / 8; place++)
    memcpy(&word, tensor + 8 * place, 8), sum += (word ^ word >> 32) * (2 * place + 1);
  return sum == part->checksum;
}

static status read_weights(const void *node, size_t place, size_t bytes, const char **data) {
  const void *value = NULL;
  int is_constant = 0;
  tensor found;
  TRY(ort.constant_input(node, place, &is_constant, &value));
  if (!is_constant) return refuse("the weights are not constant: %s", NOT_OURS);
  TRY(read_tensor(value, &found));
  *data = found.data;
  return found.rank == 1 && (size_t)found.sizes[0] == bytes ? NULL : refuse("the weights have another size: %s", NOT_OURS);
}

static status run_rows(partition_kernel *kernel, void *call, const void *const *ports, int64_t tokens) {
  const host_build *build = (const host_build *)kernel->variant->build;
  int64_t threads = threads_of(&kernel->estimate);
  return run_generated(kernel->variant->code + build->run, kernel->record, ports, tokens, threads,
                       build->shared_scratch + threads * build->thread_scratch, &kernel->estimate, call);
}

static int run_probes(void *kernel, const void *const *ports, int64_t tokens) { return !run_rows(kernel, NULL, ports, tokens); }

static void close_partition(void *opened) {
  partition_kernel *kernel = opened;
  if (kernel) host_free_weights((const host_build *)kernel->variant->build, kernel->record);
  close_kernel(kernel);
}

static status create_partition(const definition *op, const void *api, const void *node, void **made) {
  int64_t number;
  size_t inputs, outputs;
  const char *hot, *cold;
  (void)op, (void)api;
  TRY(ort.int_attribute(node, "number", &number));
  TRY(ort.count_inputs(node, &inputs));
  TRY(ort.count_outputs(node, &outputs));
  if ((size_t)number >= model.partition_count) return refuse("there is no such partition: %s", NOT_OURS);
  const partition *own = model.partitions + number;
  const variant *variant = own->variants;
  for (int64_t features = host_features(); ((const host_build *)variant->build)->features & ~features;)
    if (++variant == own->variants + own->variant_count) return refuse_cpu();
  const host_build *build = (const host_build *)variant->build;
  if (inputs != FIRST_INPUT + own->inputs || outputs != own->outputs) return refuse("a node has other ports: %s", NOT_OURS);
  TRY(read_weights(node, HOT, own->hot.bytes, &hot));
  TRY(read_weights(node, COLD, own->cold.bytes, &cold));
  if (!is_intact(hot, &own->hot) || (build->copies && !is_intact(cold, &own->cold)))
    return refuse("the weights' checksum is wrong: %s", NOT_OURS);
  partition_kernel *kernel = open_kernel(sizeof *kernel + 8 * (BLOCK_SETTINGS + build->settings));
  if (!kernel) return out_of_memory();
  kernel->partition = own, kernel->variant = variant, kernel->cold_is_checked = build->copies > 0;
  lend_session_threads(kernel->record);
  int verdict = host_prepare(kernel->record, build, variant->code, hot, cold) ? 1 : -1;
  if (verdict > 0 && variant->probes.tokens)
    verdict = host_check(run_probes, kernel, &variant->probes, own->widths, own->inputs, own->outputs);
  kernel->record[BLOCK_REDONE] = 0;
  if (verdict > 0) return *made = kernel, NULL;
  close_partition(kernel);
  return refuse_code(verdict);
}

static int64_t count_tokens(const tensor *x) {
  int64_t tokens = 1;
  for (size_t axis = 0; axis + 1 < x->rank; axis++) tokens *= x->sizes[axis];
  return tokens;
}

static size_t bytes_of(const tensor *x) { return sizeof(float) * count_tokens(x) * (x->rank ? x->sizes[x->rank - 1] : 1); }

static int have_the_same_tokens(const tensor *a, const tensor *b) {
  return a->rank == b->rank && !memcmp(a->sizes, b->sizes, 8 * (a->rank - 1));
}

/* An output has the tokens that the inputs which it reads broadcast to. */
static status shape_output(const partition *own, size_t output, const tensor *inputs, tensor *y) {
  const char *reads = own->reads + output * own->inputs;
  y->rank = 1;
  for (size_t place = 0; place < own->inputs; place++)
    if (reads[place] && inputs[place].rank > y->rank) y->rank = inputs[place].rank;
  for (size_t axis = 0; axis < y->rank; axis++) y->sizes[axis] = 1;
  y->sizes[y->rank - 1] = own->widths[own->inputs + output];
  for (const tensor *x = inputs; x < inputs + own->inputs; x++)
    for (size_t axis = 0; reads[x - inputs] && axis + 1 < x->rank; axis++)
      if (!broadcast(y->sizes + y->rank - x->rank + axis, x->sizes[axis]))
        return refuse("the shapes of a layer's inputs do not broadcast; do the model's inputs agree in their sizes?");
  return NULL;
}

/* Which of the rows of `x` broadcasting gives to a token of `y`. */
static int64_t row_for(const tensor *x, const tensor *y, int64_t token) {
  int64_t row = 0, stride = 1;
  for (size_t back = 2; back <= x->rank; back++) {
    int64_t size = x->sizes[x->rank - back], full = y->sizes[y->rank - back];
    row += token % full % size * stride, stride *= size, token /= full;
  }
  return row;
}

/* For the rare call whose tensors differ in their tokens: computes those outputs that have the tokens of `like`. */
static status run_broadcast(partition_kernel *kernel, void *call, const tensor *tensors, const tensor *like) {
  const partition *own = kernel->partition;
  size_t count = own->inputs + own->outputs, tokens = count_tokens(like), floats = 0;
  for (size_t port = 0; port < count; port++) floats += own->widths[port];
  float *copies = calloc(tokens, sizeof(float) * floats), *next = copies;
  if (!copies) return out_of_memory();
  const void *ports[count];
  for (size_t port = 0; port < count; next += tokens * own->widths[port++]) {
    const tensor *x = tensors + port;
    size_t width = own->widths[port];
    int is_read = 0;
    for (size_t output = 0; port < own->inputs && output < own->outputs; output++)
      is_read |= own->reads[output * own->inputs + port] && have_the_same_tokens(tensors + own->inputs + output, like);
    ports[port] = have_the_same_tokens(x, like) ? x->data : next;
    for (size_t token = 0; is_read && ports[port] == next && token < tokens; token++)
      memcpy(next + token * width, (float *)x->data + row_for(x, like, token) * width, sizeof(float) * width);
  }
  status failure = run_rows(kernel, call, ports, tokens);
  free(copies);
  return failure;
}

static int overlap(const tensor *a, const tensor *b) {
  uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
  return x < y + bytes_of(b) && y < x + bytes_of(a);
}

/* A caller may bind one buffer as an input and an output, but the code reads its inputs after it has begun to
 * write. So an input that overlaps an output is replaced by a copy, which is put in `copies` to be freed. */
static status separate_inputs(tensor *tensors, size_t inputs, size_t outputs, void **copies) {
  for (tensor *y = tensors + inputs; y < tensors + inputs + outputs; y++)
    for (tensor *x = tensors; x < y; x++) {
      if (!bytes_of(x) || !bytes_of(y) || !overlap(x, y)) continue;
      if (x >= tensors + inputs) return refuse("two outputs overlap; bind each to a buffer of its own");
      if (!(copies[x - tensors] = malloc(bytes_of(x)))) return out_of_memory();
      x->data = memcpy(copies[x - tensors], x->data, bytes_of(x));
    }
  return NULL;
}

static status run_tensors(partition_kernel *kernel, void *call, tensor *tensors, void **copies) {
  const partition *own = kernel->partition;
  size_t count = own->inputs + own->outputs;
  const void *ports[count];
  int alike = 1;
  for (size_t port = 0; port < count; port++) {
    tensor *x = tensors + port;
    if (port < own->inputs) {
      TRY(read_input(call, FIRST_INPUT + port, x));
      if (!x->rank || (size_t)x->sizes[x->rank - 1] != own->widths[port])
        return refuse("a layer takes rows of %zu numbers, and was given a tensor of another shape", own->widths[port]);
    } else {
      TRY(shape_output(own, port - own->inputs, tensors, x));
      TRY(make_output(call, port - own->inputs, x));
    }
    alike &= have_the_same_tokens(x, tensors);
  }
  TRY(separate_inputs(tensors, own->inputs, own->outputs, copies));
  for (size_t port = 0; port < count; port++) ports[port] = tensors[port].data;
  if (alike) return count_tokens(tensors) ? run_rows(kernel, call, ports, count_tokens(tensors)) : NULL;
  for (const tensor *y = tensors + own->inputs; y < tensors + count; y++) {
    const tensor *first = tensors + own->inputs;
    while (!have_the_same_tokens(first, y)) first++;
    if (first == y && count_tokens(y)) TRY(run_broadcast(kernel, call, tensors, y));
  }
  return NULL;
}

static status compute_partition(void *opened, void *call) {
  partition_kernel *kernel = opened;
  tensor *tensors = malloc(sizeof *tensors * (kernel->partition->inputs + kernel->partition->outputs));
  void *copies[kernel->partition->inputs];
  memset(copies, 0, sizeof copies);
  status failure = tensors ? run_tensors(kernel, call, tensors, copies) : out_of_memory();
  for (size_t place = 0; place < kernel->partition->inputs; place++) free(copies[place]);
  free(tensors);
  /* To check the cold weights sooner would bring them into memory. */
  if (!failure && __atomic_load_n(kernel->record + BLOCK_REDONE, __ATOMIC_RELAXED) &&
      !__atomic_load_n(&kernel->cold_is_checked, __ATOMIC_RELAXED)) {
    if (!is_intact((const char *)kernel->record[BLOCK_COLD_WEIGHTS], &kernel->partition->cold))
      return refuse("the weights' checksum is wrong: %s", NOT_OURS);
    __atomic_store_n(&kernel->cold_is_checked, 1, __ATOMIC_RELAXED);
  }
  return failure;
}

static const definition partition_operator = {
    EVERY_OPERATOR, .create = create_partition, .compute = compute_partition, .destroy = close_partition,
    .own_name = "Partition", .byte_inputs = FIRST_INPUT};
