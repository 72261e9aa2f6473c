"""Fused CPU versions of the mathematics in `kgtrain.scoring`."""
