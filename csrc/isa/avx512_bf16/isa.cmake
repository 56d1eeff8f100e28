cpu_ops_isa(avx512_bf16 VECTOR Avx512Bf16 RANK 5 ARCH x86_64 FLAGS -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c
            -mavx512vnni -mavx512bf16)
