cpu_ops_isa(portable RANK 0)
