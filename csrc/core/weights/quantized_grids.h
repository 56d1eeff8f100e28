// GGUF's types of 1 to 3 bits. They store each 4 or 8 weights as the number of a point in a grid, and their signs. A
// lookup for so few weights would bound the GEMM. But the weights of a group have few levels, so each type is flattened
// without loss into one of kTypes, with a code for each weight.
#pragma once

#include <span>
#include <string_view>

#include "core/context.h"

namespace cpu_ops::quantized {

enum class Grid : std::uint8_t { kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs, kIq1S, kIq1M };

// A block has 256 weights.
struct GridType {
  std::string_view name;
  Grid grid;
  Index block_bytes;
  Index points;
  Index point_size;
  std::string_view flat_name;
};

inline constexpr GridType kGridTypes[] = {
    {.name = "IQ3_S", .grid = Grid::kIq3S, .block_bytes = 110, .points = 512, .point_size = 4, .flat_name = "FLAT3_S"},
    {"IQ3_XXS", Grid::kIq3Xxs, 98, 256, 4, "FLAT3_XXS"},
    {"IQ2_S", Grid::kIq2S, 82, 1024, 8, "FLAT2"},
    {"IQ2_XS", Grid::kIq2Xs, 74, 512, 8, "FLAT2"},
    {"IQ2_XXS", Grid::kIq2Xxs, 66, 256, 8, "FLAT2_XXS"},
    {"IQ1_S", Grid::kIq1S, 50, 2048, 8, "FLAT1"},
    {"IQ1_M", Grid::kIq1M, 56, 2048, 8, "FLAT1"},
};

// Null for any other name.
const GridType* find_grid_type(std::string_view name);

// `levels` is the grid, as [points, point_size], with each value replaced by its rank among the grid's values.
void flatten_blocks(const Context& context, const GridType& type, const std::byte* levels,
                    std::span<const std::byte> blocks, std::byte* flat);

}  // namespace cpu_ops::quantized
