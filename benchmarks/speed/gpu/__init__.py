"""The stages of `tools/gpu.sh`. They need no download, and print each result as soon as they have it."""
