"""Every GPU check that needs no engine, and the GPU benchmark, for a machine that may be offline."""
