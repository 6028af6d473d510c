"""The stages of `tools/gpu.sh`. They need no download, and record each result as soon as they have it."""
