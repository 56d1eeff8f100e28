cpu_ops_isa(portable VECTOR Portable RANK 0)
