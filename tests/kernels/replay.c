// Replays one program outside Python: under the sanitizers, or for another CPU under an emulator.
//
// In:  threads, count, position, regions, words; for each region its old address, its size and its bytes; the program.
// Out: the regions' bytes afterwards. Each region gets an allocation of its exact size, so an overrun shows.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

typedef struct {
  uint64_t address, size;
  uint8_t *bytes;
} Region;

static void *read_bytes(size_t size) {
  void *bytes = malloc(size);
  if (fread(bytes, 1, size, stdin) != size)
    exit(2);
  return bytes;
}

static uint64_t read_word(void) {
  uint64_t word;
  if (fread(&word, sizeof word, 1, stdin) != 1)
    exit(2);
  return word;
}

int main(int count, char **arguments) {
  const InstructionSet *set;
  for (int i = 0; (set = instruction_set(i)) && strcmp(set->name, arguments[count - 1]);)
    i++;
  if (!set)
    return 3;
  Runtime runtime = {.pool = pool_start((int)read_word())};
  runtime.count = (int64_t)read_word();
  runtime.position = (int64_t)read_word();
  size_t region_count = read_word(), words = read_word();
  Region regions[region_count];
  for (size_t i = 0; i < region_count; i++) {
    regions[i].address = read_word();
    regions[i].size = read_word();
    regions[i].bytes = read_bytes(regions[i].size);
  }
  // Sizes and floats never look like an address, so whatever points into a region is moved with it.
  uint64_t *program = read_bytes(8 * words);
  for (size_t word = 0; word < words; word++)
    for (size_t i = 0; i < region_count; i++)
      if (program[word] - regions[i].address < regions[i].size) {
        program[word] = (uint64_t)(regions[i].bytes + (program[word] - regions[i].address));
        break;
      }

  bool succeeded = run_program(&runtime, set, (const uint8_t *)program, 8 * words, NULL);
  for (size_t i = 0; i < region_count; i++) {
    fwrite(regions[i].bytes, 1, regions[i].size, stdout);
    free(regions[i].bytes);
  }
  pool_stop(runtime.pool);
  free(runtime.scratch);
  free(program);
  return !succeeded;
}
