cpu_ops_isa(avx512_vnni VECTOR Avx512Vnni RANK 4 ARCH x86_64 FLAGS -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c
            -mavx512vnni)
