// Replays one program outside Python: under the sanitizers, or for another CPU under an emulator.
//
// In:  threads and regions; for each region its old address, its size, whether it holds addresses, and its bytes; then
//      the program, the chunks and the page tables, each after its size.
// Out: the regions' bytes afterwards. Each region gets an allocation of its exact size, so an overrun shows.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

typedef struct {
  uint64_t address, size, holds_addresses;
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

// Sizes and floats never look like an address, so whatever points into a region is moved with it.
static void relocate(void *memory, size_t bytes, const Region *regions, size_t region_count) {
  uint64_t *words = memory;
  for (size_t word = 0; word < bytes / sizeof *words; word++)
    for (size_t i = 0; i < region_count; i++)
      if (words[word] - regions[i].address < regions[i].size) {
        words[word] = (uint64_t)(regions[i].bytes + (words[word] - regions[i].address));
        break;
      }
}

int main(int count, char **arguments) {
  const InstructionSet *set;
  for (int i = 0; (set = instruction_set(i)) && strcmp(set->name, arguments[count - 1]);)
    i++;
  if (!set)
    return 3;
  Runtime runtime = {.pool = pool_start((int)read_word(), NULL)};
  size_t region_count = read_word();
  Region regions[region_count];
  for (size_t i = 0; i < region_count; i++) {
    regions[i].address = read_word();
    regions[i].size = read_word();
    regions[i].holds_addresses = read_word();
    regions[i].bytes = read_bytes(regions[i].size);
  }
  size_t program_bytes = read_word();
  uint8_t *program = read_bytes(program_bytes);
  size_t chunk_bytes = read_word();
  Chunk *chunks = read_bytes(chunk_bytes);
  int64_t *page_tables = read_bytes(read_word());
  relocate(program, program_bytes, regions, region_count);
  for (size_t i = 0; i < region_count; i++)
    if (regions[i].holds_addresses)
      relocate(regions[i].bytes, regions[i].size, regions, region_count);

  set_step(&runtime, chunks, (int64_t)(chunk_bytes / sizeof(Chunk)), page_tables);
  bool succeeded = run_program(&runtime, set, program, program_bytes, NULL);
  for (size_t i = 0; i < region_count; i++) {
    fwrite(regions[i].bytes, 1, regions[i].size, stdout);
    free(regions[i].bytes);
  }
  pool_stop(runtime.pool);
  free(runtime.scratch);
  free(program);
  free(chunks);
  free(page_tables);
  return !succeeded;
}
