"""The hand-written pipeline's own files. Its steps are in `pipelines`."""
