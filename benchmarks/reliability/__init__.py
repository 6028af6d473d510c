"""Long checks: killed runs, a soak test, and every architecture and distributed backend."""
