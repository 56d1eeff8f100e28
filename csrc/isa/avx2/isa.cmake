cpu_ops_isa(avx2 VECTOR Avx2 RANK 1 ARCH x86_64 FLAGS -mavx2 -mfma -mf16c)
