cpu_ops_isa(neon VECTOR Neon RANK 1 ARCH aarch64)
