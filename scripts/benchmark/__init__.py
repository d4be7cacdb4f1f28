"""torchcrate beside a hand-written pipeline and other servers. docs/performance.md gives the method."""
