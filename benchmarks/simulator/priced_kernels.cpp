#include "priced_kernels.h"

#include <algorithm>
#include <array>

#include "machine.h"

namespace simulator {
namespace {

using namespace cpu_ops;

constexpr Index kBytes = 2;

Kernels real;
Machine& machine = Machine::get();

// Each lambda has a type of its own, so each caller gets its own table of prices.
template <class Call>
double price(std::array<Index, 3> size, const Call& call) {
  static std::map<std::array<Index, 3>, double> prices;
  const auto [entry, is_new] = prices.try_emplace(size);
  if (is_new) {
    constexpr int kCalls = 4;  // In a row, since the clock is too coarse for one of the shortest.
    std::array<double, 5> samples = {};
    for (double& sample : samples) {
      sample = seconds_of([&] {
        for (int i = 0; i < kCalls; ++i) call();
      });
    }
    std::ranges::sort(samples);
    entry->second = samples[samples.size() / 2] / kCalls;
  }
  return entry->second;
}

// A slice that was not prefetched is read during its first row block, and the next slice during the others.
void multiply(const Gemm& gemm) {
  Gemm alone = gemm;
  alone.next = {};
  double seconds = price({gemm.m, gemm.panels, gemm.k}, [&] { real.gemm.multiply(alone); });
  if (machine.prefetched() != gemm.b.data) {
    const double first_block = seconds / static_cast<double>(ceil_div(gemm.m, real.gemm.mr));
    machine.compute(first_block, {gemm.b.data, gemm.k * kPanel * kBytes, gemm.panels});
    seconds -= first_block;
  }
  machine.prefetched() = gemm.next.data;
  machine.compute(seconds, gemm.next);
}

// The step's blocks are as large as a tile, so a tile has one segment.
void attend(const AttentionTile& tile) {
  const Segment& segment = tile.segments->at[0];
  const Index head_size = tile.shape.head_size;
  machine.compute(price({tile.rows, segment.count, head_size}, [&] { real.attention[0].attend(tile); }),
                  {segment.block, 2 * segment.count * head_size * kBytes});
}

void price_gemm(GemmKernels& kernels) {
  kernels.multiply = multiply;
  kernels.pack_a = [](Rows<const std::byte> x, Index m, Index k, Rows<std::byte> a) {
    machine.stage(price({m, k}, [&] { real.gemm.pack_a(x, m, k, a); }), m * k * kBytes);
  };
  kernels.pack_a_normalized = [](Rows<const std::byte> x, Index m, Index k, const Norm& norm, Rows<std::byte> a) {
    machine.stage(price({m, k}, [&] { real.gemm.pack_a_normalized(x, m, k, norm, a); }), m * k * kBytes);
  };
}

void price_rowwise(RowwiseKernels& kernels) {
  kernels.sum_squares = [](const std::byte* row, Index k, float mean) {
    machine.stage(price({k}, [&] { real.rowwise.sum_squares(row, k, mean); }), k * kBytes);
    return 1.0F;
  };
  kernels.apply_epilogue = [](const EpilogueBlock& block) {
    machine.compute(price({block.m, block.n, block.up != nullptr}, [&] { real.rowwise.apply_epilogue(block); }));
  };
  kernels.rotate = [](const RotaryBlock& block) {
    machine.compute(price({block.rows, block.head_size}, [&] { real.rowwise.rotate(block); }));
  };
}

void price_attention(AttentionKernels& kernels) {
  kernels.attend = attend;
  kernels.pack_queries = [](Rows<const std::byte> queries, Index rows, Index head_size, Rows<std::byte> packed) {
    machine.compute(
        price({rows, head_size}, [&] { real.attention[0].pack_queries(queries, rows, head_size, packed); }));
  };
  // One token's key is spread over all the cache lines of its panel, which have to be fetched.
  kernels.write = [](const CacheWrite& write) {
    machine.compute(price({write.count, write.shape.head_size}, [&] { real.attention[0].write(write); }),
                    {write.block, kPanel * write.shape.head_size * kBytes});
  };
  kernels.merge = [](float* state, const float* later, Index head_size) {
    machine.compute(price({head_size}, [&] { real.attention[0].merge(state, later, head_size); }));
  };
  kernels.normalize = [](const float* state, float sink, float scale, Index head_size, std::byte* out) {
    machine.compute(price({head_size}, [&] { real.attention[0].normalize(state, sink, scale, head_size, out); }));
  };
}

}  // namespace

Isa with_priced_kernels(const Isa& real_isa) {
  Isa isa = real_isa;
  Kernels& kernels = isa.kernels[static_cast<int>(kDtype)];
  real = kernels;
  price_gemm(kernels.gemm);
  price_rowwise(kernels.rowwise);
  price_attention(kernels.attention[0]);
  return isa;
}

}  // namespace simulator
