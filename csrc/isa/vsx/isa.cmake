cpu_ops_isa(vsx VECTOR Vsx RANK 1 ARCH ppc64le FLAGS -mcpu=power9)
