// Test data between guard pages, with conversions that share nothing with the kernels'.
#pragma once

#include <memory>
#include <vector>

#include "contract/index.h"

namespace cpu_ops::test {

inline constexpr Dtype kAllDtypes[] = {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16};

// Bytes of 0xff, which are NaN in every dtype. They touch an unreadable page: at their end, or one time in four at
// their start. Where sizes allow, they start on a cache line.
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
