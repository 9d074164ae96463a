
/* All that a library knows of its model. Each target's weights lie at `offset` in a tensor that has them all. */
typedef struct {
  size_t offset, bytes;
  uint64_t checksum;
} weights;

typedef struct {
  const char *build, *code;
  weights hot, cold;
  host_probes probes; /* for code that could not be run where it was built */
} variant;

typedef struct {
  size_t inputs, outputs, hot_bytes, cold_bytes;
  const size_t *widths;
  const char *reads;       /* for each output, whether it reads each input */
  const variant *variants; /* one for each target */
} partition;

typedef struct {
  const char *domain;
  size_t partition_count;
  const partition *partitions;
} tables;
extern const tables model __attribute__((visibility("hidden")));
