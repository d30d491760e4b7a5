"""`make bench`; docs/benchmarks.md gives the method and the figures."""
