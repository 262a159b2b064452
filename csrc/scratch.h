// Temporary buffers, and the sizes of the blocks that they hold.
#pragma once

#include <memory>

#include "team.h"
#include "transpose.h"

// An uninitialized array that is aligned to a cache line.
template <class Element>
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(new CacheLine[ceil_div(count * sizeof(Element), sizeof(CacheLine))]) {}
  operator Element*() const { return reinterpret_cast<Element*>(lines_.get()); }

 private:
  struct alignas(CACHE_LINE_BYTES) CacheLine {
    char bytes[CACHE_LINE_BYTES];
  };
  std::unique_ptr<CacheLine[]> lines_;
};

// Splits `total` into equal blocks of at most `max_size`, whose number is a multiple of `count_multiple`.
// Returns their size, rounded up to `size_multiple`.
inline int64_t compute_block_size(int64_t total, int64_t max_size, int64_t size_multiple, int64_t count_multiple = 1) {
  const int64_t block_count = round_up(ceil_div(total, max_size), count_multiple);
  return round_up(ceil_div(total, block_count), size_multiple);
}
