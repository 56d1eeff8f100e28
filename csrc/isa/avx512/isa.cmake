cpu_ops_isa(avx512 VECTOR Avx512 RANK 3 ARCH x86_64 FLAGS -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
