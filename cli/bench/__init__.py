"""The inputs and workloads of `mqcluster bench`, which the benchmarks also use."""
