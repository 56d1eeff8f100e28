// The program's side of the protocol in docs/instruction-counts.md. It needs nothing of cpu-ops, so that a peer's
// program can include it too.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace instructions {

// These match cases.py.
inline constexpr std::int64_t kN = 2048;
inline constexpr std::int64_t kK = 2048;
inline constexpr std::int64_t kHeads = 8;
inline constexpr std::int64_t kKvHeads = 2;
inline constexpr std::int64_t kHeadSize = 128;
inline constexpr std::int64_t kKeys = 1024;

// The command line: PROGRAM ISA CASE M [VARIANT FOLDER]
struct Command {
  Command(int argc, char** argv) {
    if (argc != 4 && argc != 6) throw std::invalid_argument("usage: PROGRAM ISA CASE M [VARIANT FOLDER]");
    isa = argv[1];
    name = argv[2];
    m = std::stoll(argv[3]);
    lists_variants = argc == 4;
    if (lists_variants) return;
    variant = argv[4];
    folder = argv[5];
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(const char* file) const {
    const auto bytes = std::filesystem::file_size(folder / file);
    std::vector<T> values(bytes / sizeof(T));
    std::ifstream(folder / file, std::ios::binary).read(reinterpret_cast<char*>(values.data()), bytes);
    return values;
  }

  void write_result(const std::vector<float>& values) const {
    std::ofstream(folder / "out.f32", std::ios::binary)
        .write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }

  std::string isa;
  std::string name;  // Of the case.
  std::int64_t m = 0;
  bool lists_variants = false;
  std::string variant;
  std::filesystem::path folder;
};

// Runs `call` between the two markers.
template <class Call>
void count(const Call& call) {
  getppid();
  call();
  getppid();
}

// Converts bfloat16 to float32.
inline std::vector<float> widen(const std::vector<std::uint16_t>& values) {
  std::vector<float> wide(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t bits = std::uint32_t{values[i]} << 16;
    std::memcpy(&wide[i], &bits, sizeof bits);
  }
  return wide;
}

}  // namespace instructions
