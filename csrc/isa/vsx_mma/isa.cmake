cpu_ops_isa(vsx_mma VECTOR VsxMmaBf16 RANK 2 ARCH ppc64le FLAGS -mcpu=power10)
