"""The records that a training run writes to its `output_dir`, and the statistics that are computed from them."""
