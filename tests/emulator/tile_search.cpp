// The products' search for tiles, with a switch by which a test asks for a kind of tile that it might not
// choose.
#include <optional>
#include <stdexcept>

#define choose_tiles choose_fastest_tiles
#include "gemv/many_rows/search.cu"
#undef choose_tiles

namespace decodeops::gemv {

static std::optional<TileShape> required;

TileShape choose_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device) {
  if (!required) return choose_fastest_tiles(call, format, device);
  const Search search(call, format, device);
  const Parts parts = {required->slices, required->splits};
  bool is_possible = false;
  search.for_each_shape(columns_of(call), parts, parts, [&](const TileShape& shape) {
    is_possible |= shape.rows == required->rows && shape.columns == required->columns &&
                   shape.sharers == required->sharers && shape.is_swapped == required->is_swapped &&
                   search.time_of(shape, columns_of(call)) < INFINITY && search.fits(shape);
  });
  if (!is_possible) throw std::runtime_error("emulator: the search would never choose such tiles");
  return *required;
}

// Called through ctypes. No rows leave the choice to the search again.
extern "C" [[gnu::visibility("default")]] void require_tiles(int rows, int columns, int slices, int splits,
                                                             int sharers, bool is_swapped) {
  required =
      rows ? std::optional(TileShape{rows, columns, slices, splits, sharers, is_swapped}) : std::nullopt;
}

}  // namespace decodeops::gemv
