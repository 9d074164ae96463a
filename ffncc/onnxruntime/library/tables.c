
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
  const char *domain;
  size_t partition_count;
  const partition *partitions;
} tables;
extern const tables model __attribute__((visibility("hidden")));
