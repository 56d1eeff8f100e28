// Test data between guard pages. Its float conversions share no code with the kernels, so that they can check those.
#pragma once

#include <memory>
#include <vector>

#include "contract/index.h"

namespace cpu_ops::test {

inline constexpr Dtype kAllDtypes[] = {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16};

// Memory filled with 0xff, which is NaN in every dtype. It ends at an unreadable page, or one time in four starts at
// one, so that an access just outside it crashes. It starts on a cache line if its size is a multiple of one.
class Guarded {
 public:
  explicit Guarded(Index bytes);
  ~Guarded();
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  Index mapped_;
  std::byte* mapping_;
  std::byte* data_;
};

double decode(Dtype dtype, std::uint32_t bits);

// Rounds to nearest even.
std::uint32_t encode(Dtype dtype, double value);

// The most that rounding to `dtype` moves a value of this size.
double half_step(Dtype dtype, double value);

// Uniform in [-1, 1), and the same on every run.
double random_value();

class Buffer {
 public:
  Buffer(Dtype dtype, Index size);
  static Buffer random(Dtype dtype, Index size, double scale = 1);

  [[nodiscard]] Index size() const { return size_; }
  [[nodiscard]] std::byte* at(Index i = 0) const { return memory_->data() + i * width_; }
  [[nodiscard]] float* floats() const { return reinterpret_cast<float*>(at()); }
  [[nodiscard]] std::uint32_t bits(Index i) const;
  void set_bits(Index i, std::uint32_t bits) const;
  [[nodiscard]] double operator[](Index i) const { return decode(dtype_, bits(i)); }
  void set(Index i, double value) const { set_bits(i, encode(dtype_, value)); }
  [[nodiscard]] std::vector<double> values() const;

  // Whether this buffer's bits are those of `other` from `offset` on.
  [[nodiscard]] bool same_as(const Buffer& other, Index offset = 0) const;

 private:
  Dtype dtype_;
  Index size_;
  Index width_;
  std::shared_ptr<Guarded> memory_;
};

}  // namespace cpu_ops::test
