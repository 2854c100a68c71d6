"""What `burstwire.aio` and the Dask backend promise beyond the conformance suite."""
