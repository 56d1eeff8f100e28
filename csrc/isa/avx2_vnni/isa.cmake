cpu_ops_isa(avx2_vnni VECTOR Avx2Vnni RANK 2 ARCH x86_64 FLAGS -mavx2 -mfma -mf16c -mavxvnni)
