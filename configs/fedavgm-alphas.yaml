# The FedProx and FedAvgM report's Figures 1 and 4: FedAvg and FedAvgM on Fashion-MNIST, at seven alphas.
extends: fedavgm-fashion
eval: {every: 25, batchnorm: fresh}  # for both, or FedAvg alone would be scored with statistics that lag
sweep:
  variants:
    fedavg: {server: fedavg}
    fedavgm: {}
  grid:
    partition.alpha: [0.001, 0.01, 0.1, 1, 10, 100, 10000]
  seeds: 3
