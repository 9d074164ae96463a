
/* All that a library knows of its model. */
typedef struct {
  size_t bytes;
  uint64_t checksum;
} weights;

typedef struct {
  const char *build, *code;
  host_probes probes; /* for code that could not be run where it was built */
} variant;

typedef struct {
  size_t inputs, outputs, variant_count;
  weights hot, cold; /* as the model stores them, once for all variants */
  const size_t *widths;
  const char *reads;       /* for each output, whether it reads each input */
  const variant *variants; /* best first */
} partition;

typedef struct {
  const char *code;
  int64_t features, run, work, scratch; /* The last three are offsets in the code. */
} attention_variant;

typedef struct {
  int64_t depth, width; /* 0 if the code takes any */
  size_t variant_count;
  const attention_variant *variants; /* best first */
  host_probes probes;
  size_t probe_widths[5]; /* of q, k, v, a mask and the result */
} attention;

typedef struct {
  const char *domain, *targets;
  size_t partition_count, attention_count;
  const partition *partitions;
  const attention *attentions;
} tables;
extern const tables model __attribute__((visibility("hidden")));
