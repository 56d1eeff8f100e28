cpu_ops_isa(neon_dotprod VECTOR NeonDotprod RANK 2 ARCH aarch64 FLAGS -march=armv8.2-a+dotprod)
