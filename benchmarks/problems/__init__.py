"""The jobs that the suites and the sweep time, each with its reference and its contenders."""
