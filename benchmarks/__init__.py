"""Speed and memory beside stock TRL. Run `make bench`; docs/performance.md has the method."""
