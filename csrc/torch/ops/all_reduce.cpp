// The op that adds a tensor up over the ranks of one machine. cpu_ops/_ops/all_reduce.py sets up its arguments.
#include "core/collective/all_reduce.h"

#include <fcntl.h>

#include <array>

#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// Each rank locks the byte of its number in the segment's file. The system drops a lock when its process ends.
bool holds_lock(int file, Index rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// `member` is [rank, ranks, file descriptor]. It is a tensor so that a saved graph does not hold the descriptor.
// Ranks that are threads of one process give a descriptor of -1, and are taken to be alive.
Tensor all_reduce_op(MaybeTensor given, Tensor x_tensor, const Tensor& segment_tensor, Tensor member_tensor) {
  constexpr const char* kOp = "all_reduce";
  Argument x(kOp, "x", std::move(x_tensor));
  const Dtype dtype = x.dense().float_dtype();
  Argument member(kOp, "member", std::move(member_tensor));
  const std::span numbers = member.with_shape(std::array{Index{3}}, "[rank, ranks, file]")
                                .as_integers(ScalarType::Int)
                                .elements<const std::int32_t>();
  Argument memory(kOp, "segment", segment_tensor);
  if (!memory.with_dims(1, "[bytes]").with_dtype(ScalarType::Byte).tensor().is_contiguous() ||
      reinterpret_cast<std::uintptr_t>(memory.bytes()) % kCacheLine != 0) {
    memory.refuse(" must be dense, and start on a cache line");
  }
  const SharedSegment segment = {.memory = memory.elements<std::byte>(), .ranks = numbers[1], .rank = numbers[0]};
  if (segment.rank < 0 || segment.rank >= segment.ranks || segment.ranks > kMaxRanks) {
    member.refuse(" names rank ", segment.rank, " of ", segment.ranks, ", but there may be 1 to ", kMaxRanks, " ranks");
  }
  if (segment.slot_bytes() < 1) memory.refuse(" has ", memory.size(0), " bytes, too few for ", segment.ranks, " ranks");

  Tensor out = output(kOp, std::move(given), x.shape(), x.dtype(), {&x, &memory, &member});
  run_and_record("cpu_ops::_all_reduce",
                 [context = current_context(), segment, dtype, file = numbers[2], from = x.bytes(),
                  count = x.tensor().numel(), to = static_cast<std::byte*>(out.data_ptr())] {
                   all_reduce(context, segment, dtype, from, count, to,
                              [&](Index rank) { return file < 0 || holds_lock(file, rank); });
                 });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<all_reduce_op>(m, "_all_reduce", "Tensor x, Tensor(b!) segment, Tensor member");
}

CPU_OPS_EXPORT(all_reduce, "_all_reduce", all_reduce_op)

}  // namespace cpu_ops
