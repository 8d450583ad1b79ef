"""Pipeline parallelism: a model partitioned into stages by layers."""
