"""Times Ostinato beside its peers. See docs/benchmarks.md."""
