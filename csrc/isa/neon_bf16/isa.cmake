cpu_ops_isa(neon_bf16 VECTOR NeonBf16 RANK 3 ARCH aarch64 FLAGS -march=armv8.2-a+dotprod+bf16+i8mm)
