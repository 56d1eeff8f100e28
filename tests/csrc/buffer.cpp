#include "buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>

namespace cpu_ops::test {
namespace {

struct Format {
  int fraction_bits;
  int exponent_bits;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] std::uint32_t sign() const { return 1U << (fraction_bits + exponent_bits); }
  [[nodiscard]] std::uint32_t infinity() const { return sign() - (1U << fraction_bits); }
  [[nodiscard]] int exponent(double value) const {
    return value == 0 ? 1 - bias() : std::max(std::ilogb(value), 1 - bias());
  }
};

Format format(Dtype dtype) {
  constexpr Format kFormats[] = {{23, 8}, {7, 8}, {10, 5}};
  return kFormats[static_cast<int>(dtype)];
}

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52); }

}  // namespace

Guarded::Guarded(Index bytes) {
  const Index page = sysconf(_SC_PAGESIZE);
  const Index usable = round_up(bytes, page);
  mapped_ = usable + 2 * page;
  void* const area = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<std::byte*>(area);
  if (mprotect(mapping_, page, PROT_NONE) != 0 || mprotect(mapping_ + page + usable, page, PROT_NONE) != 0)
    throw std::bad_alloc();
  data_ = mapping_ + page + (random_value() < -0.5 ? 0 : usable - bytes);
  std::memset(data_, 0xff, bytes);
}

Guarded::~Guarded() { munmap(mapping_, mapped_); }

double decode(Dtype dtype, std::uint32_t bits) {
  const Format f = format(dtype);
  const std::uint32_t magnitude = bits & (f.sign() - 1);
  const int field = static_cast<int>(magnitude >> f.fraction_bits);
  const std::uint32_t digits = magnitude - (static_cast<std::uint32_t>(std::max(field - 1, 0)) << f.fraction_bits);
  double value = digits * power_of_two(std::max(field, 1) - f.bias() - f.fraction_bits);
  if (magnitude >= f.infinity()) value = magnitude == f.infinity() ? INFINITY : NAN;
  return (bits & f.sign()) != 0 ? -value : value;
}

std::uint32_t encode(Dtype dtype, double value) {
  const Format f = format(dtype);
  const std::uint32_t sign = std::signbit(value) ? f.sign() : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? f.sign() - 1 : f.infinity());
  const int exponent = f.exponent(value);
  const auto digits = static_cast<Index>(std::nearbyint(std::abs(value) * power_of_two(f.fraction_bits - exponent)));
  return sign |
         static_cast<std::uint32_t>(min(f.infinity(), (Index{exponent + f.bias() - 1} << f.fraction_bits) + digits));
}

double half_step(Dtype dtype, double value) {
  return power_of_two(format(dtype).exponent(value) - format(dtype).fraction_bits - 1);
}

double random_value() {
  static std::uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  return static_cast<double>(state >> 11) * 0x1p-52 - 1;
}

Buffer::Buffer(Dtype dtype, Index size)
    : dtype_(dtype),
      size_(size),
      width_(dtype == Dtype::kFloat32 ? 4 : 2),
      memory_(std::make_shared<Guarded>(size * width_)) {}

Buffer Buffer::random(Dtype dtype, Index size, double scale) {
  const Buffer buffer(dtype, size);
  for (Index i = 0; i < size; ++i) buffer.set(i, random_value() * scale);
  return buffer;
}

std::uint32_t Buffer::bits(Index i) const {
  return width_ == 4 ? *reinterpret_cast<std::uint32_t*>(at(i)) : *reinterpret_cast<std::uint16_t*>(at(i));
}

void Buffer::set_bits(Index i, std::uint32_t bits) const { std::memcpy(at(i), &bits, width_); }

std::vector<double> Buffer::values() const {
  std::vector<double> all(size_);
  for (Index i = 0; i < size_; ++i) all[i] = (*this)[i];
  return all;
}

bool Buffer::same_as(const Buffer& other, Index offset) const {
  return std::memcmp(at(), other.at(offset), size_ * width_) == 0;
}

}  // namespace cpu_ops::test
