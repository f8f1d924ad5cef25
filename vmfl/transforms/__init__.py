"""What happens to an update on its way to the aggregator: faults, compression, and clipping with noise."""
