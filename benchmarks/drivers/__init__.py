"""Each driver trains with one system, in that system's environment, which may be Python 3.7.

`python -m benchmarks.drivers.NAME DATA OUT SECONDS...` saves its tables in OUT at those times.
"""
