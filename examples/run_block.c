/* Runs an exported block on raw float32 tokens from standard input, and writes the results likewise.
 *
 *   ffncc export examples/bert_base.yaml --format c -o block
 *   cc examples/run_block.c -Iblock -Lblock -lffn -Wl,-rpath,'$ORIGIN' -o block/run
 *   block/run < x.f32 > y.f32
 */
#include <stdio.h>

#include "ffn.h"

enum { BATCH = 64 };
static float x[BATCH][FFN_D_MODEL], y[BATCH][FFN_D_OUT];

int main(void) {
  ffn_block *block;
  ffn_status status = ffn_create(0, &block);
  size_t tokens;
  while (status == FFN_OK && (tokens = fread(x, sizeof *x, BATCH, stdin)) > 0) {
    status = ffn_run(block, *x, NULL, *y, tokens);
    if (status == FFN_OK) fwrite(y, sizeof *y, tokens, stdout);
  }
  ffn_destroy(block);
  if (status != FFN_OK) fprintf(stderr, "%s\n", ffn_status_text(status));
  return status != FFN_OK;
}
