"""Measures kgtrain beside DGL-KE. docs/benchmarks.md has the method and the results."""
