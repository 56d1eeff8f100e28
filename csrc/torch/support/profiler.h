// Shows work that does not go through the dispatcher in torch's profiler.
#pragma once

#include <torch/csrc/stable/library.h>

namespace cpu_ops {

// Records a call in torch's profiler, as the dispatcher would.
class ProfilerScope {
 public:
  explicit ProfilerScope(const char* name) { aoti_record_function_start(name, nullptr, nullptr, 0, &record_); }
  ProfilerScope(const ProfilerScope&) = delete;
  ProfilerScope& operator=(const ProfilerScope&) = delete;
  ~ProfilerScope() { aoti_record_function_end(record_); }

 private:
  AtenRecordFunctionHandle record_ = nullptr;
};

}  // namespace cpu_ops
