"""burstwire beside other libraries: two processes, interleaved rounds, ratios of medians."""
