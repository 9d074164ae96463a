/* Runs an exported whole model on one text or pair, and prints a line for each row of the answer.
 * Each argument is a token's id, with its type after a colon if that is not 0.
 *
 *   ffncc export cross-encoder/ms-marco-MiniLM-L6-v2 --whole --format c -o model
 *   cc examples/run_model.c -Imodel -Lmodel -lffn -Wl,-rpath,'$ORIGIN' -o model/run
 *   model/run 101 4937 102 4937:1 102:1
 */
#include <stdio.h>
#include <stdlib.h>

#include "ffn.h"

int main(int count, char **arguments) {
  size_t length = count - 1, floats = FFN_WIDTH * (FFN_ANSWERS_TOKENS ? length : 1);
  int32_t ids[count], types[count];
  for (size_t at = 0; at < length; at++) {
    ids[at] = -1, types[at] = 0;
    sscanf(arguments[at + 1], "%d:%d", ids + at, types + at);
  }
  float *answers = malloc(floats * sizeof *answers);
  ffn_model *model;
  ffn_status status = ffn_create(0, &model);
  if (status == FFN_OK) status = ffn_run(model, ids, types, &length, 1, 0, answers);
  for (size_t at = 0; status == FFN_OK && at < floats; at++) printf("%.9g%c", answers[at], (at + 1) % FFN_WIDTH ? ' ' : '\n');
  ffn_destroy(model);
  free(answers);
  if (status != FFN_OK) fprintf(stderr, "%s\n", ffn_status_text(status));
  return status != FFN_OK;
}
